#include "tensor/evaluate.h"

#include "engine/plan.h"
#include "engine/variable.h"
#include "graph/error.h"

namespace trestle {

std::vector<Array> evaluate(const Tensors& outputs, const std::vector<Feed>& feeds,
                            const RunOptions& options) {
  Program program{.outputs = outputs};
  for (const auto& [placeholder, values] : feeds) {
    if (values.type() != placeholder.type()) {
      throw InputError("a placeholder of {} was given {}", toString(placeholder.type()),
                       toString(values.type()));
    }
    program.inputs.push_back(placeholder);
  }
  Runtime runtime(options);
  Plan plan(runtime, program);
  for (size_t i = 0; i < feeds.size(); ++i) plan.feed(i, feeds[i].values.bytes());
  plan.run();
  std::vector<Array> results;
  for (const Tensor& output : outputs) results.push_back(fetch(plan, results.size(), output.type()));
  return results;
}

Array fetch(Plan& plan, size_t output, const TensorType& type) {
  Array values(type.dtype, type.shape);
  plan.fetch(output, values.bytes());
  return values;
}

Array read(Runtime& runtime, Variable& variable) {
  Array values(variable.type.dtype, variable.type.shape);
  variable.read(runtime.stream(variable.context), values.bytes().data());
  return values;
}

void write(Runtime& runtime, Variable& variable, const Array& values) {
  if (values.count() != variable.type.shape.count()) {
    throw InputError("{} is {} and cannot be set to {}", variable.name, toString(variable.type),
                     toString(values.type()));
  }
  if (values.dtype() == variable.type.dtype) {
    variable.write(runtime.stream(variable.context), values.bytes().data());
  } else {
    write(runtime, variable, values.to(variable.type.dtype));
  }
}

}  // namespace trestle
