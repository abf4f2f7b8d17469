#include "keyed_flags.hpp"

#include <CLI/StringTools.hpp>
#include <charconv>
#include <cmath>
#include <map>
#include <stdexcept>

namespace train {
namespace {

namespace zp = zeropar;
using zp::detail::concat;

/// A key with no value counts as true.
class Keys {
 public:
  Keys(const char* flag, const std::string& text) : flag_(concat(flag, " ", text)) {
    for (const std::string& item : CLI::detail::split(text, ',')) {
      const std::size_t equals = item.find('=');
      const std::string key = CLI::detail::trim_copy(item.substr(0, equals));
      if (key.empty() && equals == std::string::npos) continue;
      const std::string value = equals == std::string::npos ? "true" : item.substr(equals + 1);
      if (!values_.emplace(key, CLI::detail::trim_copy(value)).second)
        refuse(key + " is given twice");
    }
  }

  std::vector<std::string> unread() const {
    std::vector<std::string> keys;
    keys.reserve(values_.size());
    for (const auto& entry : values_) keys.push_back(entry.first);
    return keys;
  }

  bool has(const char* key) const { return values_.contains(key); }

  template <class Value>
  void read(const char* key, Value& value) {
    known_ += concat(known_.empty() ? "" : ", ", key);
    if (auto given = values_.extract(key)) parse(key, given.mapped(), value);
  }

  template <class Value>
  void read_one_of(const char* key, Value& value, const std::map<std::string, Value>& meanings) {
    std::optional<std::string> name;
    read(key, name);
    if (!name) return;
    std::string names;
    for (const auto& meaning : meanings) names += concat(names.empty() ? "" : ", ", meaning.first);
    if (!meanings.contains(*name)) refuse(concat(key, " must be one of ", names));
    value = meanings.at(*name);
  }

  void require_all_read() const {
    if (values_.empty()) return;
    refuse(concat(
        "there is no key ", values_.begin()->first, ", only ", known_,
        has_list_ ? ". Join the items of a list with +, since a comma starts the next key" : ""));
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw std::runtime_error(concat(flag_, ": ", cause));
  }

 private:
  template <class Value>
  void parse(const char* key, const std::string& text, Value& value) {
    if constexpr (std::is_same_v<Value, std::string>) {
      if (text.empty()) refuse(concat(key, " has an empty value"));
      value = text;
    } else if constexpr (std::is_same_v<Value, bool>) {
      const std::string word = CLI::detail::to_lower(text);
      value = word == "true" || word == "1";
      if (!value && word != "false" && word != "0") refuse(concat(key, " must be true or false"));
    } else if constexpr (std::is_arithmetic_v<Value>) {
      const char* end = text.data() + text.size();
      const auto [stop, error] = std::from_chars(text.data(), end, value);
      if (error != std::errc() || stop != end || value < 0 || !std::isfinite(value))
        refuse(concat(key, " must be a ", std::is_integral_v<Value> ? "whole " : "",
                      "number of 0 or more"));
    } else if constexpr (requires { value.has_value(); }) {
      parse(key, text, value.emplace());
    } else {
      has_list_ = true;
      value.clear();
      for (const std::string& item : CLI::detail::split(text, '+'))
        parse(key, CLI::detail::trim_copy(item), value.emplace_back());
    }
  }

  std::string flag_, known_;
  std::map<std::string, std::string> values_;
  bool has_list_ = false;
};

}  // namespace

std::vector<std::string> keys_in(const char* flag, const std::string& text) {
  return Keys(flag, text).unread();
}

zp::LoraOptions parse_lora(const std::string& text, zp::LoraOptions options) {
  Keys keys("--lora", text);
  zp::LoraOptions& o = options;
  if (keys.has("targets")) o.targets.clear();
  if (keys.has("trainable")) o.trainable.clear();
  std::vector<std::string> targets, trainable;
  keys.read("r", o.rank);
  keys.read("alpha", o.alpha);
  keys.read("dropout", o.dropout);
  keys.read("targets", targets);
  keys.read("trainable", trainable);
  keys.read_one_of("bias", o.biases,
                   {{"none", zp::TrainedBiases::none},
                    {"lora", zp::TrainedBiases::adapted},
                    {"all", zp::TrainedBiases::all}});
  keys.read("rslora", o.rank_stabilized);
  keys.read("plus", o.up_lr_multiplier);
  keys.read("pissa", o.pissa);
  keys.read("quick", o.quick);
  keys.read("mixer", o.mixer);
  keys.read("mora", o.mora);
  keys.read("lora_bias", o.up_bias);
  keys.read_one_of(
      "tying", o.tying,
      {{"weight", zp::Tying::weight}, {"adapter", zp::Tying::adapter}, {"none", zp::Tying::none}});
  keys.require_all_read();
  // As in PEFT, the end of a name will do.
  for (const std::string& name : targets) o.targets.insert(o.targets.end(), {name, "*." + name});
  for (const std::string& name : trainable) {
    const bool whole = name.ends_with("weight") || name.ends_with("bias") || name.ends_with("*");
    o.trainable.push_back(concat("*", name, whole ? "" : ".*"));
  }
  zp::detail::validate(o);
  return o;
}

zp::DistillationOptions parse_distill(const std::string& text, zp::DistillationOptions options) {
  Keys keys("--distill", text);
  zp::DistillationOptions& o = options;
  keys.read("labels", o.labels);
  keys.read("kl", o.kl);
  keys.read("hidden", o.hidden);
  keys.read("attention", o.attention);
  keys.read("temperature", o.temperature);
  keys.read("layers", o.teacher_layers);
  keys.require_all_read();
  return o;
}

zp::DpoOptions parse_dpo(const std::string& text, zp::DpoOptions options) {
  Keys keys("--dpo", text);
  keys.read("beta", options.beta);
  keys.require_all_read();
  if (options.beta == 0.0F) keys.refuse("beta must be positive");
  return options;
}

zp::GenerationOptions parse_generation(const std::string& text, zp::GenerationOptions options) {
  Keys keys("--generate", text);
  zp::GenerationOptions& o = options;
  keys.read("max_new_tokens", o.max_new_tokens);
  keys.read("min_new_tokens", o.min_new_tokens);
  keys.read("end", o.other_end_ids);
  keys.read("temperature", o.temperature);
  keys.read("top_k", o.top_k);
  keys.read("top_p", o.top_p);
  keys.read("repetition_penalty", o.repetition_penalty);
  keys.require_all_read();
  zp::detail::validate(o);
  return o;
}

zp::ExpertOptions parse_experts(const std::string& text, zp::ExpertOptions options) {
  const bool bare = !text.empty() && text[0] >= '0' && text[0] <= '9';
  Keys keys("--experts", (bare ? "count=" : "") + text);
  zp::ExpertOptions& o = options;
  const zp::Gate earlier_gate = o.gate;
  keys.read("count", o.count);
  keys.read_one_of("gate", o.gate,
                   {{"naive", zp::Gate::naive},
                    {"switch", zp::Gate::switch_top1},
                    {"gshard", zp::Gate::gshard}});
  if (o.gate != earlier_gate) o.top_k.reset();  // Each gate has its own.
  keys.read("top_k", o.top_k);
  keys.read("capacity", o.capacity);
  keys.read("eval_capacity", o.evaluation_capacity);
  keys.read("noise", o.noisy);
  keys.read("balance", o.balance_weight);
  keys.require_all_read();
  return o.resolved();
}

}  // namespace train
