// Writing and running the small programs that generation is made of.
#pragma once

#include <chrono>
#include <list>

#include "engine/plan.h"
#include "tensor/array.h"

namespace trestle {

class Runner;

/// Has the program replace rows of a variable. The index has no repeats, and its negative entries are
/// dropped.
void overwrite(Program& program, const std::shared_ptr<Variable>& variable, const Tensor& index,
               const Tensor& rows);
/// i64, all -1.
Array unused(const Dims& shape);
/// Returns all of the program's inputs.
Tensors addInputs(Program& program, const std::vector<Array>& examples);
void run(Plan& plan, const std::vector<Array>& inputs);

/// The most recently used plans, by name.
class Plans {
 public:
  Plans(Runner& runner, size_t most) : runner_(&runner), most_(most) {}

  /// A new plan is run once on `idle`, inputs that change nothing, if there are any.
  Plan& get(const std::string& key, const std::vector<Array>& idle, const std::function<Program()>& write);
  void clear() { plans_.clear(); }
  /// Spent on making plans and on their first runs.
  std::chrono::duration<double> setupTime() const { return setupTime_; }

 private:
  Runner* runner_;
  size_t most_;
  /// The most recently used comes first.
  std::list<std::pair<std::string, Plan>> plans_;
  std::chrono::duration<double> setupTime_{};
};

}  // namespace trestle
