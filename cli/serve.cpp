#include <ctime>
#include <nlohmann/json.hpp>

#include "cli/generate.h"
#include "cli/server.h"

namespace trestle::cli {
namespace {

/// Beyond those that run or wait, so that a full queue can be answered as such.
constexpr int64_t spareConnections = 32;
constexpr int64_t usualContext = 4096;

/// A file's name without its extension, a folder's name, or a hub's name as it was given.
std::string nameOf(const std::filesystem::path& model) {
  if (is_regular_file(model)) return model.stem();
  return is_directory(model) ? canonical(model).filename() : model;
}

}  // namespace

void serve(const Options& options) {
  const ServeOptions& own = options.serve;
  const Access access{own.host, own.port, own.key};
  access.check();
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const LanguageModel language = languageOf(*model, options);
  const openai::ServedModel served{language, own.name.empty() ? nameOf(options.model) : own.name,
                                   own.context.value_or(std::min(language.context(), usualContext)),
                                   std::time(nullptr)};
  GenerationService service(language, {own.streams, served.context, true}, own.queue);
  Server server(access, served, service);
  server.run(own.streams + own.queue + spareConnections, [&] {
    if (options.json) {
      printJson({{"url", server.url()}, {"model", served.name}, {"context", served.context}});
    } else {
      print(fmt::format("serving '{}' at {}, with a context of {} tokens", served.name, server.url(),
                        served.context));
    }
  });
}

}  // namespace trestle::cli
