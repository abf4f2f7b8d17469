// An opcode split at its dots, and the families that turn one into a handler.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "ptx/program.hpp"

namespace gpusim::ptx {

struct Type {
  enum class Kind { None, Predicate, Unsigned, Signed, Float, BrainFloat, TensorFloat };

  Kind kind = Kind::None;
  int bits = 0;  // of one element
  bool is_pair = false;

  bool is_integer() const { return kind == Kind::Unsigned || kind == Kind::Signed; }
  bool is_signed() const { return kind == Kind::Signed; }
  bool is_float() const { return kind == Kind::Float || kind == Kind::BrainFloat; }
  int bytes() const { return bits / (is_pair ? 4 : 8); }
  bool operator==(const Type&) const = default;
};

/// A family takes the modifiers that it implements. One that is left over makes the opcode unknown,
/// so that no modifier is ever ignored by accident.
class Opcode {
 public:
  explicit Opcode(std::string_view spelling);

  bool is(std::string_view wanted) const { return base_ == wanted; }
  Type type(std::size_t index = 0) const { return index < types_.size() ? types_[index] : Type{}; }
  bool has(std::string_view modifier) const {
    return std::ranges::find(modifiers_, modifier) != modifiers_.end();
  }
  bool take(std::string_view modifier) { return std::erase(modifiers_, modifier) > 0; }
  /// Takes the first of `choices` that is present and returns its index, or -1.
  int take_one_of(std::initializer_list<std::string_view> choices);
  /// For hints that do not change the result.
  void ignore(std::initializer_list<std::string_view> hints);
  bool fully_understood() const { return modifiers_.empty(); }

 private:
  std::string_view base_;
  std::vector<Type> types_;
  std::vector<std::string_view> modifiers_;
};

// Each gets an instruction whose operands are resolved, fills in what its handler needs, and
// returns the handler; or null if the opcode is not one of its own.
Handler select_move(Opcode& opcode, Instruction& instruction);
Handler select_integer(Opcode& opcode, Instruction& instruction);
Handler select_floating(Opcode& opcode, Instruction& instruction);
Handler select_conversion(Opcode& opcode, Instruction& instruction);
Handler select_memory(Opcode& opcode, Instruction& instruction);
Handler select_cooperative(Opcode& opcode, Instruction& instruction);
Handler select_matrix(Opcode& opcode, Instruction& instruction);
/// For calls to functions that the driver provides.
Handler select_system_call(std::string_view name, Instruction& instruction);

}  // namespace gpusim::ptx
