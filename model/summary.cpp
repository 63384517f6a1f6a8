// A model as text.
#include <ostream>

#include "model/inspect.h"
#include "model/lent_weights.h"

namespace trestle {

void Model::summarize(std::ostream& out, int verbosity) {
  if (verbosity < 0 || verbosity > 2)
    throw InputError("a summary's verbosity is 0, 1 or 2, not {}", verbosity);
  const Summary summary = runner_ ? trestle::summarize(*this) : Summary{};
  std::map<std::string, const Summary::Row*> rows;
  for (const Summary::Row& row : summary.layers) rows[row.name] = &row;
  size_t width = 0;
  for (const auto& layer : layers_)
    width = std::max(width, layer->getName().size() + layer->getType().size());

  for (const auto& layer : layers_) {
    std::string line = fmt::format("{} ({})", layer->getName(), layer->getType());
    if (runner_) {
      const Summary::Row& row = *rows.at(layer->getName());
      line = fmt::format("{:<{}}{:<16} {} parameters on {}", line, width + 5, toColonString(row.shape),
                         row.parameters, row.engine);
    }
    out << trim(line) << '\n';
    if (verbosity == 0) continue;
    for (const Setting& setting : layer->describe().settings) {
      if (setting.key != "type" && setting.key != "name")
        out << fmt::format("    {} = {}\n", setting.key, setting.value);
    }
    if (verbosity == 1 || !runner_) continue;
    for (const WeightStore::Entry& weight : lentWeights_->list(*layer))
      out << fmt::format("    {} is {}\n", weight.name, toColonString(weight.shape));
  }
  if (runner_) out << fmt::format("{} parameters, {} trainable\n", summary.parameters, summary.trainable);
}

}  // namespace trestle
