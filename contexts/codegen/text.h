// Scalar expressions as source text.
#pragma once

#include <fmt/core.h>

#include <map>
#include <string>

#include "graph/expr.h"

namespace trestle::codegen {

/// A constant, a cast or a formula of `body`, with these arguments, which must be names.
std::string instructionText(const Expr& body, const Instr& instr, const std::array<std::string, 3>& args);
std::string formulaText(Prim prim, DType type, const std::array<std::string, 3>& args);
std::string constantText(Number value, DType type);
/// An element as it is stored, in its compute type.
std::string widened(const std::string& value, DType dtype);
/// A value of the compute type `from`, as it is stored in `dtype`.
std::string narrowed(const std::string& value, DType from, DType dtype);
/// Both of those in turn.
std::string rounded(const std::string& value, DType from, DType dtype);

/// Statements being written. Asking twice for the same value gives the same name.
class Code {
 public:
  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text += fmt::format(format, std::forward<Args>(args)...);
    text += '\n';
  }
  /// The name of a constant with this value, which is 0 unless `condition` holds, if there is one.
  std::string define(std::string_view type, const std::string& value, const std::string& condition = "");
  /// Starts a block after `head`. What is defined in it is forgotten at its end.
  void open(const std::string& head);
  void close();

  std::string text;

 private:
  std::map<std::string, std::string> names_;
  std::vector<std::map<std::string, std::string>> outer_;
  int count_ = 0;
};

}  // namespace trestle::codegen
