// PTX text as a tree. Names are views into the text, which outlives the tree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

namespace gpusim::ptx {

struct Operand {
  enum class Kind { Word, Address, List };

  Kind kind = Kind::Word;
  std::string_view word;  // a name or a literal; the base of an address
  bool negated = false;   // by '-' on a literal, by '!' on a predicate
  std::int64_t offset = 0;
  std::vector<Operand> elements;  // of {a, b}, (a, b) or a|b
};

struct Variable {
  std::string_view space;  // ".reg", ".shared", ...
  std::string_view name;
  std::size_t element_bytes = 1;
  std::size_t bytes = 0;
  std::size_t alignment = 1;
  bool is_register_family = false;  // %r<8> declares %r0 to %r7
  bool is_extern = false;
  std::vector<Operand> initializer;
};

struct Statement {
  enum class Kind { Instruction, Label, BranchTargets, Declaration, OpenScope, CloseScope };

  Kind kind = Kind::Instruction;
  int line = 0;
  std::string_view name;  // the opcode with its modifiers, or the label
  Operand guard;
  std::vector<Operand> operands;
  std::vector<Variable> variables;
  std::uint32_t used_bytes = ~0U;  // clang widens vector loads, and says which bytes it wanted
};

struct Function {
  std::vector<Variable> results, parameters;
  std::vector<Statement> body;
  std::uint64_t max_threads = 1024;  // from __launch_bounds__
};

struct Module {
  std::map<std::string_view, Function> functions;
  std::map<std::string_view, Variable> variables;
};

Module parse(std::string_view source);

bool is_literal(std::string_view word);
/// The value of an integer literal, or the bits of a 0f or 0d literal.
std::uint64_t literal_bits(const Operand& literal);

}  // namespace gpusim::ptx
