// Trains an LSTM on the bytes of a text, and then has it write some of its own.
#include <iostream>
#include <random>

#include "formats/file.h"
#include "model/model.h"

namespace {

using namespace trestle;

/// As in text.ini.
constexpr int64_t window = 64;
constexpr int64_t symbols = 256;

/// Each run of `window` bytes, starting from `first`, as a row of ids.
Array rowsOf(std::string_view text, size_t first, int64_t rows) {
  std::vector<int32_t> ids;
  for (const char byte : text.substr(first, rows * window)) ids.push_back(static_cast<unsigned char>(byte));
  return {{rows, window}, ids};
}

/// The label at each place is the byte after it.
std::unique_ptr<Dataset> samplesOf(std::string_view text) {
  const int64_t rows = (std::ssize(text) - 1) / window;
  return createDataset({rowsOf(text, 0, rows)}, {rowsOf(text, 1, rows)});
}

std::string continued(Model& model, std::string text, int length) {
  std::mt19937 random(1);  // NOLINT(cert-msc*): the same text at every run.
  for (int i = 0; i < length; ++i) {
    const Array chances = model.inference({rowsOf(text, text.size() - window, 1)})[0];
    std::vector<float> last(chances.values<float>().end() - symbols, chances.values<float>().end());
    for (float& chance : last) chance *= chance;  // A temperature of one half: fewer misspellings.
    text += static_cast<char>(std::discrete_distribution(last.begin(), last.end())(random));
  }
  return text;
}

void run(const char* description, const char* path) {
  const std::string text = readFile(path, int64_t{1} << 30);
  if (text.size() < 40 * window) throw InputError("{} is too short; give a few pages at least", path);
  const size_t held = text.size() / 20;
  const auto model = createModel();
  model->loadFromConfig(description);
  model->setDataset(DatasetMode::train, samplesOf(std::string_view(text).substr(held)));
  model->setDataset(DatasetMode::valid, samplesOf(std::string_view(text).substr(0, held)));

  const auto report = [](const EpochStats& stats) {
    // The loss of a sample is summed over its places.
    std::cout << "epoch " << stats.epoch << ": "
              << stats.valid.value_or(RunStats{}).loss / window / std::log(2)
              << " bits per byte on held-out text\n";
  };
  model->train({}, {.epoch = report});
  std::cout << continued(*model, text.substr(0, window), 300).substr(window) << "\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw InputError("usage: text_lstm MODEL.ini TEXT_FILE");
    run(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
