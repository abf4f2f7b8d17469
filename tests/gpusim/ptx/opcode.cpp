#include "ptx/opcode.hpp"

#include <map>

namespace gpusim::ptx {

Opcode::Opcode(std::string_view spelling) {
  using enum Type::Kind;
  static const std::map<std::string_view, Type> known_types = {
      {"pred", {Predicate, 1}},    {"b8", {Unsigned, 8}},
      {"b16", {Unsigned, 16}},     {"b32", {Unsigned, 32}},
      {"b64", {Unsigned, 64}},     {"u8", {Unsigned, 8}},
      {"u16", {Unsigned, 16}},     {"u32", {Unsigned, 32}},
      {"u64", {Unsigned, 64}},     {"s8", {Signed, 8}},
      {"s16", {Signed, 16}},       {"s32", {Signed, 32}},
      {"s64", {Signed, 64}},       {"f16", {Float, 16}},
      {"f32", {Float, 32}},        {"f64", {Float, 64}},
      {"bf16", {BrainFloat, 16}},  {"f16x2", {Float, 16, true}},
      {"tf32", {TensorFloat, 32}}, {"bf16x2", {BrainFloat, 16, true}}};
  base_ = spelling.substr(0, spelling.find('.'));
  spelling.remove_prefix(base_.size());
  while (!spelling.empty()) {
    const std::string_view part = spelling.substr(1, spelling.find('.', 1) - 1);
    spelling.remove_prefix(part.size() + 1);
    if (const auto type = known_types.find(part); type != known_types.end()) {
      types_.push_back(type->second);
    } else {
      modifiers_.push_back(part);
    }
  }
}

int Opcode::take_one_of(std::initializer_list<std::string_view> choices) {
  int index = 0;
  for (const std::string_view choice : choices) {
    if (take(choice)) return index;
    ++index;
  }
  return -1;
}

void Opcode::ignore(std::initializer_list<std::string_view> hints) {
  for (const std::string_view hint : hints) take(hint);
}

}  // namespace gpusim::ptx
