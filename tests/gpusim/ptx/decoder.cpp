// Turns a kernel's syntax into a Program. Calls are inlined, with their parameters in local memory.
#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>

#include "core/violation.hpp"
#include "ptx/opcode.hpp"
#include "ptx/program.hpp"

namespace gpusim::ptx {
namespace {

// A multiple of the 128 bytes that the banks span, so that the gaps change no bank.
constexpr std::uint32_t shared_gap = 1024;
constexpr std::size_t max_call_depth = 32;

std::uint32_t reserve(std::uint32_t& used, const Variable& variable) {
  const auto alignment = static_cast<std::uint32_t>(variable.alignment);
  const std::uint32_t offset = (used + alignment - 1) / alignment * alignment;
  used = offset + static_cast<std::uint32_t>(variable.bytes);
  return offset;
}

std::optional<Row> special_register(std::string_view name) {
  static const std::map<std::string_view, Row> rows = {
      {"%tid", ThreadIndexRow},
      {"%ntid", BlockSizeRow},
      {"%ctaid", BlockIndexRow},
      {"%nctaid", GridSizeRow},
      {"%laneid", LaneRow},
      {"%warpid", WarpRow},
      {"%lanemask_lt", LanesBelowRow},
      {"%lanemask_le", LanesUpToRow},
      {"%lanemask_gt", LanesAboveRow},
      {"%lanemask_ge", LanesFromRow},
      {"%lanemask_eq", OwnLaneRow},
      {"%dynamic_smem_size", DynamicSharedBytesRow},
      {"_", SinkRow}};
  const std::size_t dot = name.find('.');
  const auto found = rows.find(name.substr(0, dot));
  if (found == rows.end()) return std::nullopt;
  return found->second + (dot == std::string_view::npos ? 0 : name.back() - 'x');
}

struct Scope {
  std::unordered_map<std::string_view, Row> rows;  // a variable's row holds its address
  std::vector<std::string_view> register_families;
  std::map<std::string_view, std::uint32_t> labels;
  std::map<std::string_view, const Statement*> branch_tables;
  std::vector<std::uint32_t> open_branches;  // those whose label has not been found yet
};

/// One inlined copy of a function.
struct Frame {
  std::deque<Scope> scopes{1};
  std::vector<std::uint32_t> returns;
  std::size_t depth = 0;
};

class Decoder {
 public:
  Decoder(const Module& module, const PlaceVariable& place) : module_(module), place_(place) {}

  Program decode(const Function& kernel) {
    Frame frame;
    for (const Variable& parameter : kernel.parameters) {
      const std::uint32_t offset = reserve(program_.parameter_bytes, parameter);
      program_.parameters.push_back({offset, static_cast<std::uint32_t>(parameter.bytes)});
      frame.scopes[0].rows[parameter.name] = literal(parameter_window + offset);
    }
    inline_body(kernel, frame);
    emit(kernel.body.back(), frame).flow = Flow::Exit;

    program_.max_threads = kernel.max_threads;
    // Hardware promises the dynamic array only its declared alignment, 16 bytes in practice.
    program_.dynamic_shared_offset = (shared_end_ + shared_gap + 127) / 128 * 128;
    program_.literals.emplace_back(dynamic_shared_row_, program_.dynamic_shared_offset);
    find_join_points(program_);
    return std::move(program_);
  }

 private:
  std::uint32_t next_index() const { return static_cast<std::uint32_t>(program_.code.size()); }

  Row literal(Bits value) {
    const auto [entry, is_new] = literal_rows_.try_emplace(value, program_.rows);
    if (is_new) program_.literals.emplace_back(program_.rows++, value);
    return entry->second;
  }

  Row storage_for(const Variable& variable) {
    if (variable.space == ".reg") return program_.rows++;
    if (variable.space == ".local" || variable.space == ".param") {
      return literal(local_window + reserve(program_.local_bytes, variable));
    }
    // A function's shared variable is one object however often the function is inlined.
    if (const auto known = static_rows_.find(&variable); known != static_rows_.end()) {
      return known->second;
    }
    if (variable.space != ".shared") return static_rows_[&variable] = literal(place_(variable));
    if (variable.is_extern) return dynamic_shared_row_;
    shared_end_ += shared_gap;
    const std::uint32_t offset = reserve(shared_end_, variable);
    reserve(program_.static_shared_bytes, variable);
    program_.shared_variables.push_back({offset, static_cast<std::uint32_t>(variable.bytes)});
    return static_rows_[&variable] = literal(offset);
  }

  Row lookup(std::string_view name, Frame& frame) {
    const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (std::size_t depth = frame.scopes.size(); depth-- > 0;) {
      Scope& scope = frame.scopes[depth];
      if (const auto found = scope.rows.find(name); found != scope.rows.end()) return found->second;
      if (std::ranges::count(scope.register_families, family) > 0) {
        return scope.rows[name] = program_.rows++;
      }
    }
    if (const auto row = special_register(name)) return *row;
    if (name == "WARP_SZ") return literal(warp_size);
    const auto variable = module_.variables.find(name);
    if (variable == module_.variables.end()) reject("unknown PTX name '", name, "'");
    return storage_for(variable->second);
  }

  Row row_of(const Operand& operand, Type type, Frame& frame) {
    if (!is_literal(operand.word)) return lookup(operand.word, frame);
    if (operand.word.find('.') == std::string_view::npos) return literal(literal_bits(operand));
    const double value = std::stod(std::string(operand.word)) * (operand.negated ? -1 : 1);
    return literal(type.bits == 64 ? std::bit_cast<Bits>(value)
                                   : std::bit_cast<std::uint32_t>(static_cast<float>(value)));
  }

  /// Computes `!p` or `name+8` into a fresh row, so that handlers see only plain operands.
  Row materialize(const char* spelling, Row left, Bits right, const Statement& statement) {
    Instruction extra;
    extra.source = &statement;
    extra.out[0] = program_.rows++;
    extra.in = {left, literal(right)};
    extra.outputs = 1;
    extra.inputs = 2;
    Opcode opcode(spelling);
    extra.run = select_integer(opcode, extra);
    program_.code.push_back(extra);
    return extra.out[0];
  }

  Instruction blank(const Statement& statement, Frame& frame) {
    Instruction instruction;
    instruction.source = &statement;
    if (!statement.guard.word.empty()) instruction.guard = lookup(statement.guard.word, frame);
    instruction.guard_negated = statement.guard.negated;
    return instruction;
  }

  Instruction& emit(const Statement& statement, Frame& frame) {
    return program_.code.emplace_back(blank(statement, frame));
  }

  void add_operand(const Operand& operand, bool is_output, Type type, Instruction& to,
                   Frame& frame) {
    if (operand.kind == Operand::Kind::List) {
      for (const Operand& element : operand.elements)
        add_operand(element, is_output, type, to, frame);
      return;
    }
    if (is_output ? to.outputs == to.out.size() : to.inputs == to.in.size()) {
      reject("unknown opcode '", to.source->name, "': too many operands");
    }
    Row row = row_of(operand, type, frame);
    if (operand.kind == Operand::Kind::Address) {
      to.offset.at(to.inputs) = operand.offset;
    } else if (operand.offset != 0) {
      row = materialize("add.s64", row, operand.offset, *to.source);
    } else if (operand.negated && !is_literal(operand.word)) {
      row = materialize("xor.pred", row, 1, *to.source);
    }
    (is_output ? to.out[to.outputs++] : to.in[to.inputs++]) = row;
  }

  void operation(const Statement& statement, Opcode& opcode, Frame& frame) {
    Instruction instruction = blank(statement, frame);
    const bool is_plain_barrier = (opcode.is("bar") || opcode.is("barrier")) && !opcode.has("red");
    bool is_output = !is_plain_barrier && !opcode.is("cp") && !opcode.is("nanosleep");
    for (const Operand& operand : statement.operands) {
      is_output &= operand.kind != Operand::Kind::Address;
      add_operand(operand, std::exchange(is_output, false), opcode.type(), instruction, frame);
    }
    for (const auto select : {select_move, select_memory, select_conversion, select_cooperative,
                              select_matrix, select_floating, select_integer}) {
      Opcode attempt = opcode;
      Instruction candidate = instruction;
      candidate.run = select(attempt, candidate);
      if (candidate.run == nullptr || !attempt.fully_understood()) continue;
      note_shared_access(candidate, opcode);
      program_.code.push_back(candidate);
      return;
    }
    reject("unknown opcode '", statement.name, "' at PTX line ", statement.line);
  }

  void note_shared_access(const Instruction& instruction, const Opcode& opcode) {
    const bool is_access = opcode.is("ld") || opcode.is("st") || opcode.is("atom") ||
                           opcode.is("red") || opcode.is("cp");
    if (!is_access || instruction.space == Space::Global || instruction.element_bytes == 0 ||
        opcode.has("param") || opcode.has("local")) {
      return;
    }
    const std::uint32_t elements = instruction.source->used_bytes == ~0U ? instruction.elements : 1;
    program_.narrowest_shared_access =
        std::min(program_.narrowest_shared_access, instruction.element_bytes * elements);
  }

  void call(const Statement& statement, Frame& caller) {
    const std::vector<Operand>& operands = statement.operands;
    const std::size_t name_at = operands.at(0).kind == Operand::Kind::List ? 1 : 0;
    const std::string_view name = operands.at(name_at).word;
    const auto rows_of = [&](std::size_t index) {
      std::vector<Row> rows;
      if (index >= operands.size()) return rows;
      for (const Operand& element : operands[index].elements)
        rows.push_back(row_of(element, {}, caller));
      return rows;
    };
    const std::vector<Row> results = rows_of(0);
    const std::vector<Row> arguments = rows_of(name_at + 1);

    const auto callee = module_.functions.find(name);
    if (callee == module_.functions.end()) {
      Instruction& instruction = emit(statement, caller);
      for (const Row row : arguments) instruction.in.at(instruction.inputs++) = row;
      instruction.run = select_system_call(name, instruction);
      if (instruction.run == nullptr)
        reject("unsupported indirect or external call to '", name, "'");
      return;
    }
    if (caller.depth == max_call_depth) reject("unsupported recursive call to '", name, "'");
    Frame frame;
    frame.depth = caller.depth + 1;
    if (!statement.guard.word.empty()) {
      frame.returns.push_back(next_index());
      Instruction& skip = emit(statement, caller);
      skip.flow = Flow::Branch;
      skip.guard_negated = !skip.guard_negated;
    }
    const Function& function = callee->second;
    for (std::size_t i = 0; i < results.size(); ++i) {
      frame.scopes[0].rows[function.results.at(i).name] = results[i];
    }
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      frame.scopes[0].rows[function.parameters.at(i).name] = arguments[i];
    }
    inline_body(function, frame);
  }

  void instruction(const Statement& statement, Frame& frame) {
    Opcode opcode(statement.name);
    if (opcode.is("call")) {
      call(statement, frame);
    } else if (opcode.is("exit")) {
      emit(statement, frame).flow = Flow::Exit;
    } else if (opcode.is("ret")) {
      frame.returns.push_back(next_index());
      emit(statement, frame).flow = Flow::Branch;
    } else if (opcode.is("bra") || opcode.is("brx")) {
      frame.scopes.back().open_branches.push_back(next_index());
      Instruction& branch = emit(statement, frame);
      branch.flow = opcode.is("bra") ? Flow::Branch : Flow::IndexedBranch;
      branch.on_undefined = OnUndefined::Reject;
      if (opcode.is("brx"))
        branch.in[branch.inputs++] = row_of(statement.operands.at(0), {}, frame);
    } else {
      operation(statement, opcode, frame);
    }
  }

  /// Labels are scoped like names, so a branch that this scope cannot resolve goes to the next.
  void close_scope(Frame& frame) {
    const Scope scope = std::move(frame.scopes.back());
    frame.scopes.pop_back();
    for (const std::uint32_t index : scope.open_branches) {
      Instruction& branch = program_.code[index];
      const std::string_view label = branch.source->operands.back().word;
      if (scope.labels.contains(label)) {
        branch.target = scope.labels.at(label);
      } else if (scope.branch_tables.contains(label)) {
        branch.target = static_cast<std::uint32_t>(program_.branch_tables.size());
        auto& table = program_.branch_tables.emplace_back();
        for (const Operand& entry : scope.branch_tables.at(label)->operands) {
          table.push_back(scope.labels.at(entry.word));
        }
      } else if (frame.scopes.size() == 1) {
        reject("unknown PTX label '", label, "'");
      } else {
        frame.scopes.back().open_branches.push_back(index);
      }
    }
  }

  void inline_body(const Function& function, Frame& frame) {
    for (const Statement& statement : function.body) {
      Scope& scope = frame.scopes.back();
      switch (statement.kind) {
        case Statement::Kind::Instruction: instruction(statement, frame); break;
        case Statement::Kind::Label: scope.labels[statement.name] = next_index(); break;
        case Statement::Kind::BranchTargets:
          scope.branch_tables[statement.name] = &statement;
          break;
        case Statement::Kind::OpenScope: frame.scopes.emplace_back(); break;
        case Statement::Kind::CloseScope: close_scope(frame); break;
        case Statement::Kind::Declaration:
          for (const Variable& variable : statement.variables) {
            if (variable.is_register_family) {
              scope.register_families.push_back(variable.name);
            } else {
              scope.rows[variable.name] = storage_for(variable);
            }
          }
      }
    }
    for (const std::uint32_t index : frame.returns) program_.code[index].target = next_index();
  }

  const Module& module_;
  const PlaceVariable& place_;
  Program program_;
  std::unordered_map<Bits, Row> literal_rows_;
  std::map<const Variable*, Row> static_rows_;
  std::uint32_t shared_end_ = 0;
  Row dynamic_shared_row_ = program_.rows++;
};

}  // namespace

Program decode(const Module& module, std::string_view kernel, const PlaceVariable& place) {
  const auto function = module.functions.find(kernel);
  if (function == module.functions.end()) reject("the unit's PTX does not define this kernel");
  return Decoder(module, place).decode(function->second);
}

}  // namespace gpusim::ptx
