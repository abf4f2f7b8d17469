#include <algorithm>
#include <cctype>
#include <charconv>
#include <string>
#include <utility>

#include "core/violation.hpp"
#include "ptx/syntax.hpp"

namespace gpusim::ptx {
namespace {

/// Splits the text into words, strings and single punctuation marks, one token ahead.
class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) { next(); }

  std::string_view peek() const { return token_; }
  int line() const { return line_; }

  std::string_view next() {
    skip_blanks();
    std::size_t length = 0;
    while (length < rest_.size()) {
      if (rest_.substr(length, 2) == "::") {
        length += 2;
      } else if (is_word_character(rest_[length])) {
        ++length;
      } else {
        break;
      }
    }
    if (length == 0 && !rest_.empty()) length = rest_[0] == '"' ? rest_.find('"', 1) + 1 : 1;
    const std::string_view taken = std::exchange(token_, rest_.substr(0, length));
    rest_.remove_prefix(length);
    return taken;
  }

  /// Like `next`, where the text may not end yet.
  std::string_view take() {
    if (token_.empty()) reject("PTX line ", line_, ": unexpected end of the text");
    return next();
  }

  bool accept(std::string_view wanted) {
    if (token_ != wanted) return false;
    next();
    return true;
  }

  void expect(std::string_view wanted) {
    if (!accept(wanted))
      reject("PTX line ", line_, ": expected '", wanted, "', found '", token_, "'");
  }

  void skip_line() {
    drop_until("\n");
    next();
  }

 private:
  static bool is_word_character(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.' || c == '%' ||
           c == '$';
  }

  void drop_until(std::string_view end) {
    rest_.remove_prefix(std::min(rest_.find(end), rest_.size()));
  }

  void skip_blanks() {
    while (!rest_.empty()) {
      if (rest_.starts_with("//")) {
        drop_until("\n");
      } else if (std::isspace(static_cast<unsigned char>(rest_[0])) != 0) {
        line_ += rest_[0] == '\n' ? 1 : 0;
        rest_.remove_prefix(1);
      } else {
        return;
      }
    }
  }

  std::string_view rest_;
  std::string_view token_;
  int line_ = 1;
};

bool is_state_space(std::string_view word) {
  // Inline assembly in the vendor's headers also writes ".reg.b16", with no space.
  return word == ".reg" || word.starts_with(".reg.") || word == ".param" || word == ".local" ||
         word == ".shared" || word == ".global" || word == ".const";
}

class Parser {
 public:
  explicit Parser(std::string_view source) : lexer_(source) {}

  Module module() {
    Module result;
    bool is_extern = false;
    while (!lexer_.peek().empty()) {
      const std::string_view word = lexer_.peek();
      if (word == ".version" || word == ".target" || word == ".address_size" || word == ".file") {
        lexer_.skip_line();
      } else if (word == ".visible" || word == ".weak" || word == ".extern" || word == ".common") {
        is_extern = lexer_.next() == ".extern";
        continue;
      } else if (lexer_.accept(".entry") || lexer_.accept(".func")) {
        function(result);
      } else if (is_state_space(word)) {
        for (Variable& variable : declaration()) {
          variable.is_extern = is_extern;
          result.variables[variable.name] = variable;
        }
      } else {
        reject("PTX line ", lexer_.line(), ": unknown directive '", word, "'");
      }
      is_extern = false;
    }
    return result;
  }

 private:
  std::uint64_t number() { return literal_bits(operand()); }

  void function(Module& module) {
    Function result;
    result.results = parameter_list();
    const std::string_view name = lexer_.take();
    result.parameters = parameter_list();
    while (lexer_.peek() != "{") {
      const std::string_view word = lexer_.take();
      if (word == ";") return;  // only a prototype
      if (word == ".maxntid" || word == ".reqntid") {
        result.max_threads = number();
        while (lexer_.accept(",")) result.max_threads *= number();
      }
    }
    int depth = 0;
    do {
      const Statement& added = result.body.emplace_back(statement());
      if (added.kind == Statement::Kind::OpenScope) ++depth;
      if (added.kind == Statement::Kind::CloseScope) --depth;
    } while (depth > 0);
    module.functions[name] = std::move(result);
  }

  std::vector<Variable> parameter_list() {
    std::vector<Variable> result;
    if (!lexer_.accept("(")) return result;
    while (!lexer_.accept(")")) {
      result.push_back(declarator(variable_type()));
      lexer_.accept(",");
    }
    return result;
  }

  Variable variable_type() {
    Variable result;
    const std::string_view space = lexer_.peek();
    result.space = space.substr(0, space.find('.', 1));
    bool describes_pointee = false;
    while (lexer_.peek().starts_with('.')) {
      const std::string_view word = lexer_.take();
      const std::size_t digits = word.find_first_of("123456789");
      if (word == ".align") {
        const std::uint64_t alignment = number();
        if (!describes_pointee) result.alignment = alignment;
      } else if (word == ".ptr") {
        describes_pointee = true;
      } else if (digits != std::string_view::npos) {
        result.element_bytes = std::stoul(std::string(word.substr(digits))) / 8;
      }
    }
    result.alignment = std::max(result.alignment, result.element_bytes);
    return result;
  }

  Variable declarator(Variable result) {
    result.name = lexer_.take();
    result.bytes = result.element_bytes;
    if (lexer_.accept("<")) {
      result.is_register_family = true;
      number();
      lexer_.expect(">");
    }
    while (lexer_.accept("[")) {
      result.bytes *= lexer_.peek() == "]" ? 0 : number();
      lexer_.expect("]");
    }
    if (lexer_.accept("=")) {
      // Addresses in an initialiser stay as stray words, refused only if a kernel uses them.
      while (lexer_.peek() != ";") {
        if (lexer_.accept("{") || lexer_.accept("}") || lexer_.accept(",")) continue;
        result.initializer.push_back(word());
      }
    }
    return result;
  }

  std::vector<Variable> declaration() {
    const Variable type = variable_type();
    std::vector<Variable> result{declarator(type)};
    while (lexer_.accept(",")) result.push_back(declarator(type));
    lexer_.expect(";");
    return result;
  }

  Statement statement() {
    Statement result;
    skip_annotations(result);
    result.line = lexer_.line();
    if (lexer_.accept("{")) {
      result.kind = Statement::Kind::OpenScope;
    } else if (lexer_.accept("}")) {
      result.kind = Statement::Kind::CloseScope;
    } else if (is_state_space(lexer_.peek())) {
      result.kind = Statement::Kind::Declaration;
      result.variables = declaration();
    } else {
      if (lexer_.accept("@")) result.guard = word();
      result.name = lexer_.take();
      if (lexer_.accept(":")) {
        const bool is_table = lexer_.accept(".branchtargets");
        result.kind = is_table ? Statement::Kind::BranchTargets : Statement::Kind::Label;
        if (!is_table) return result;
      }
      result.operands = operands_until(";");
    }
    return result;
  }

  void skip_annotations(Statement& next) {
    while (true) {
      if (lexer_.peek() == ".loc") {
        lexer_.skip_line();
      } else if (lexer_.accept(".pragma")) {
        constexpr std::string_view prefix = "\"used_bytes_mask ";
        const std::string_view pragma = lexer_.take();
        if (pragma.starts_with(prefix)) {
          next.used_bytes = std::stoul(std::string(pragma.substr(prefix.size())), nullptr, 0);
        }
      } else if (!lexer_.accept(";")) {
        return;
      }
    }
  }

  std::vector<Operand> operands_until(std::string_view end) {
    std::vector<Operand> result;
    while (!lexer_.accept(end)) {
      result.push_back(operand());
      lexer_.accept(",");
    }
    return result;
  }

  Operand word() {
    Operand result;
    result.negated = lexer_.accept("-") || lexer_.accept("!");
    result.word = lexer_.take();
    return result;
  }

  Operand operand() {
    Operand result;
    if (lexer_.peek() == "{" || lexer_.peek() == "(") {
      result.kind = Operand::Kind::List;
      result.elements = operands_until(lexer_.take() == "{" ? "}" : ")");
    } else if (lexer_.accept("[")) {
      result = operand();
      result.kind = Operand::Kind::Address;
      lexer_.expect("]");
    } else {
      result = word();
      while (lexer_.accept("+")) result.offset += static_cast<std::int64_t>(literal_bits(word()));
      if (lexer_.accept("|")) {
        result.elements = {result, word()};
        result.kind = Operand::Kind::List;
      }
    }
    return result;
  }

  Lexer lexer_;
};

}  // namespace

Module parse(std::string_view source) { return Parser(source).module(); }

bool is_literal(std::string_view word) { return !word.empty() && word[0] >= '0' && word[0] <= '9'; }

std::uint64_t literal_bits(const Operand& literal) {
  std::string_view digits = literal.word;
  if (digits.ends_with('U')) digits.remove_suffix(1);
  const bool is_hex =
      digits.size() > 2 && digits[0] == '0' && std::string_view("xXfFdD").find(digits[1]) < 6;
  if (is_hex) digits.remove_prefix(2);
  std::uint64_t value = 0;
  const char* end = digits.data() + digits.size();
  if (digits.empty() || std::from_chars(&digits[0], end, value, is_hex ? 16 : 10).ptr != end) {
    reject("unsupported PTX literal '", literal.word, "'");
  }
  return literal.negated ? 0 - value : value;
}

}  // namespace gpusim::ptx
