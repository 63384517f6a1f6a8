// All that `trestle check-engine` does: the op table, short training runs, and a survey of the ops.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/dtype.h"

namespace trestle::conformance {

/// Makes a layer or an optimizer from "type|key=value|...".
template <class Create>
auto fromText(const Create& create, const std::string& text) {
  const size_t bar = std::min(text.find('|'), text.size());
  return create(text.substr(0, bar), {text.substr(bar)});
}

struct Trial {
  /// "case/variant".
  std::string name;
  /// A dtype that it needs and the engine says it lacks. It is then not run.
  std::function<std::optional<DType>()> lacks;
  /// What is wrong, or nothing.
  std::function<std::optional<std::string>()> run;
};

/// Every case in every variant, then the training runs.
std::vector<Trial> trials(const std::string& engine);

struct OpReport {
  std::string op;
  /// Of its uses in the f32 cases, how many the engine has a kernel for. The rest run through the definition.
  int uses = 0;
  int native = 0;
  /// Its largest use, and how long that takes here and on the cpu engine. 0 if it failed.
  std::string operands;
  double seconds = 0;
  double cpuSeconds = 0;
};

/// Every op that the cases use, the slowest compared with the cpu engine first.
std::vector<OpReport> surveyOps(const std::string& engine);

}  // namespace trestle::conformance
