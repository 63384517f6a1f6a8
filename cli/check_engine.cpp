#include <map>
#include <nlohmann/json.hpp>

#include "cli/options.h"
#include "cli/output.h"
#include "conformance/engine_check.h"
#include "graph/error.h"

namespace trestle::cli {
namespace {

using conformance::OpReport;
using conformance::Trial;

/// As one word for a shell.
std::string shellWord(const std::string& text) {
  if (text.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:") ==
      std::string::npos)
    return text;
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

std::string repeatCommand(const Options& options, const std::string& trial) {
  std::string command = shellWord(options.program) + " check-engine " + shellWord(options.engine);
  for (const std::string& library : options.plugins) command += " --plugin " + shellWord(library);
  return command + " --case " + shellWord(trial);
}

std::vector<Trial> chosenTrials(const Options& options) {
  std::vector<Trial> trials = conformance::trials(options.engine);
  if (options.topic.empty()) return trials;
  std::vector<std::string> names;
  for (const Trial& trial : trials) names.push_back(trial.name.substr(0, trial.name.find('/')));
  names.erase(std::ranges::unique(names).begin(), names.end());
  std::erase_if(trials, [&](const Trial& trial) {
    return trial.name != options.topic && !trial.name.starts_with(options.topic + "/");
  });
  if (trials.empty())
    throw InputError("there is no case '{}'; {}", options.topic, suggest(options.topic, names));
  return trials;
}

std::string howItRuns(const OpReport& op) {
  if (op.native == op.uses) return "native";
  return op.native == 0 ? "definition" : fmt::format("native in {} of {}", op.native, op.uses);
}

void printOps(const std::vector<OpReport>& ops) {
  std::vector<std::vector<std::string>> rows{{"op", "runs as", "us", "cpu us", "timed on"}};
  for (const OpReport& op : ops) {
    rows.push_back({op.op, howItRuns(op), op.seconds > 0 ? fmt::format("{:.1f}", op.seconds * 1e6) : "failed",
                    fmt::format("{:.1f}", op.cpuSeconds * 1e6), op.operands});
  }
  printTable("llrrl", rows);
}

}  // namespace

void checkEngine(const Options& options) {
  const std::vector<Trial> trials = chosenTrials(options);
  int passed = 0;
  Json failures = Json::array();
  std::map<std::string, int> lacking;
  for (size_t i = 0; i < trials.size(); ++i) {
    const Trial& trial = trials[i];
    // Left on the screen if a kernel crashes the process.
    showProgress("checking", static_cast<double>(i) / static_cast<double>(trials.size()), {trial.name});
    if (const auto dtype = trial.lacks()) {
      ++lacking[std::string(toString(*dtype))];
    } else if (const auto problem = trial.run()) {
      failures.push_back(
          {{"case", trial.name}, {"problem", *problem}, {"repeat", repeatCommand(options, trial.name)}});
      if (!options.json)
        print(fmt::format("FAILED {}\n  {}\n  repeat with: {}", trial.name, *problem,
                          repeatCommand(options, trial.name)));
    } else {
      ++passed;
    }
  }

  const std::vector<OpReport> ops =
      options.topic.empty() ? conformance::surveyOps(options.engine) : std::vector<OpReport>{};
  // Nothing is ever skipped: an op that the engine declines runs through its definition.
  if (options.json) {
    Json line{{"passed", passed}, {"failed", failures.size()}, {"skipped", 0},
              {"lacks", lacking}, {"failures", failures},      {"ops", Json::array()}};
    for (const OpReport& op : ops) {
      line["ops"].push_back({{"op", op.op},
                             {"runs_as", howItRuns(op)},
                             {"us", op.seconds * 1e6},
                             {"cpu_us", op.cpuSeconds * 1e6},
                             {"timed_on", op.operands}});
    }
    printJson(line);
  } else {
    if (!ops.empty()) printOps(ops);
    for (const auto& [dtype, count] : lacking)
      print(fmt::format("the device declares that it lacks {}, so {} cases do not apply", dtype, count));
    print(fmt::format("{} passed, {} failed, 0 skipped", passed, failures.size()));
  }
  if (!failures.empty()) throw Error("the engine '{}' does not conform", options.engine);
}

}  // namespace trestle::cli
