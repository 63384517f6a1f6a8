#include "model/starter.h"

#include <cmath>
#include <numeric>
#include <unordered_set>

#include "data/classes.h"
#include "data/csv_columns.h"
#include "data/images.h"
#include "data/tokenizer.h"
#include "formats/file.h"
#include "formats/idx.h"
#include "formats/image.h"
#include "formats/ini.h"
#include "formats/npy.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;
using Keys = std::vector<Setting>;

constexpr int64_t batchSize = 32;
/// Whole numbers with more values than this are a quantity, and words with more are names.
constexpr int64_t mostNumberedClasses = 20;
constexpr int64_t mostWords = 1000;

std::string text(int64_t number) { return std::to_string(number); }

struct Moments {
  double count = 0;
  double mean = 0;
  double squares = 0;

  void add(double value) {
    const double step = value - mean;
    mean += step / ++count;
    squares += step * (value - mean);
  }
  double deviation() const { return squares > 0 ? std::sqrt(squares / count) : 1; }
};

/// What the model must give: one of some classes, or else numbers.
struct Target {
  int64_t classes = 0;
  int64_t width = 1;
  Moments values;
};

class Writer {
 public:
  explicit Writer(fs::path file) : file_(std::move(file)) {}

  std::string take() { return std::move(text_); }
  /// From the INI file's folder, unless that leads upwards.
  std::string path(const fs::path& data) const {
    const fs::path relative = fs::proximate(fs::absolute(data), fs::absolute(file_).parent_path());
    return *relative.begin() == ".." ? fs::absolute(data).lexically_normal() : relative;
  }

  /// Names from the data may be in it, so nothing in it may end the line or join the next.
  void comment(std::string words) {
    std::ranges::replace_if(words, [](unsigned char c) { return c < ' ' || c == '\\'; }, '?');
    text_ += fmt::format("{}# {}\n", text_.empty() || afterComment_ ? "" : "\n", words);
    afterComment_ = true;
  }

  void section(const std::string& name, const Keys& keys) {
    text_ += (std::exchange(afterComment_, false) ? "" : "\n") + toIni({{name, keys}});
  }

  /// Enough epochs for a few thousand steps.
  void settings(int64_t samples, Keys keys, const char* rate = "0.001") {
    constexpr int64_t steps = 3000;
    const int64_t epochs = std::clamp<int64_t>(steps * batchSize / std::max<int64_t>(samples, 1), 3, 100);
    comment("`trestle keys NAME` lists the keys of a section or a type.");
    comment("Training ends early after `patience` epochs with no better validation result.");
    keys.insert(keys.end(), {{"epochs", text(epochs)},
                             {"patience", "10"},
                             {"batch_size", text(batchSize)},
                             {"engine", "auto"},
                             {"save_path", file_.filename().replace_extension(".safetensors")}});
    section("Model", keys);
    comment("If the loss jumps about, lower the rate.");
    section("Optimizer", {{"type", "adam"}, {"learning_rate", rate}});
  }

  void settings(int64_t samples, const Target& target, Keys keys = {}) {
    keys.insert(keys.begin(), {"loss", target.classes > 0 ? "cross" : "mse"});
    settings(samples, std::move(keys));
  }

  void splitTrainingSet(int64_t samples, Keys keys) {
    comment("validation_split is the share that is held out, to show how the model does on new samples.");
    keys.push_back({"validation_split", samples < 1000 ? "0.2" : "0.1"});
    section("train_set", keys);
  }

  void denseLayers(Keys first = {}) {
    comment("Each layer reads the one above it. With more data, try more units or more layers.");
    const Keys dense{{"type", "fully_connected"}, {"unit", "128"}, {"activation", "relu"}};
    first.insert(first.begin(), dense.begin(), dense.end());
    section("hidden1", first);
    section("hidden2", dense);
  }

  /// Halves an image until it is small.
  void convolutions(const Dims& shape) {
    comment("Channels, height and width.");
    section("image", {{"type", "input"}, {"input_shape", toColonString(shape)}});
    comment("Each layer reads the one above it. With more data, try more filters.");
    int64_t side = std::min(shape[1], shape[2]);
    for (int stage = 1; stage == 1 || side >= 8; ++stage, side /= 2) {
      section("conv" + text(stage), {{"type", "conv2d"},
                                     {"filters", text(16 << std::min(stage, 4))},
                                     {"kernel_size", "3,3"},
                                     {"padding", "same"},
                                     {"activation", "relu"}});
      if (side < 2) break;
      section("pool" + text(stage),
              {{"type", "pooling2d"}, {"pooling", "max"}, {"pool_size", "2,2"}, {"stride", "2,2"}});
    }
    section("flat", {{"type", "flatten"}});
    comment("Raise the rate if the validation loss rises while the training loss falls.");
    section("dropout", {{"type", "dropout"}, {"dropout_rate", "0.25"}});
  }

  void head(const Target& target) {
    if (target.classes > 0) {
      comment("A unit for each class.");
      section("classes",
              {{"type", "fully_connected"}, {"unit", text(target.classes)}, {"activation", "softmax"}});
      return;
    }
    section("output", {{"type", "fully_connected"}, {"unit", text(target.width)}});
    comment("The labels' deviation and mean, so that the layers above can work with numbers near 1.");
    section("values", {{"type", "rescale"},
                       {"scale", fmt::format("{:.4g}", target.values.deviation())},
                       {"offset", fmt::format("{:.7g}", target.values.mean)}});
  }

 private:
  fs::path file_;
  std::string text_;
  bool afterComment_ = false;
};

/// The middle height and width of some of the images, scaled down until they are quick to train on.
Dims usualShape(const Strings& images) {
  constexpr size_t looked = 64;
  constexpr double longestSide = 64;
  std::array<std::vector<int64_t>, 3> sizes;
  for (size_t i = 0; i < images.size(); i += (images.size() + looked - 1) / looked) {
    const Dims shape = imageShape(images[i]);
    for (int axis = 0; axis < 3; ++axis) sizes[axis].push_back(shape[axis]);
  }
  for (std::vector<int64_t>& each : sizes) std::ranges::sort(each);
  const auto middle = [&](int axis) { return static_cast<double>(sizes[axis][sizes[axis].size() / 2]); };
  const double scale = std::min(1.0, longestSide / std::max(middle(1), middle(2)));
  const auto side = [&](int axis) { return std::max<int64_t>(std::llround(middle(axis) * scale), 2); };
  return {sizes[0].back(), side(1), side(2)};
}

void forImages(Writer& out, const fs::path& root) {
  const auto part = [&](const Strings& names) {
    for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
      if (entry.is_directory() && std::ranges::count(names, toLower(entry.path().filename().string())) > 0)
        return entry.path();
    }
    return fs::path();
  };
  // A class may be called "train" too, but then it holds its images itself.
  fs::path train = part({"train", "training"});
  const auto isImage = [](const fs::directory_entry& entry) { return hasImageEnding(entry.path()); };
  const bool hasParts = !train.empty() && std::none_of(fs::directory_iterator(train), {}, isImage);
  if (!hasParts) train = root;
  Strings classes;
  Strings images;
  for (const auto& [name, files] : namingFile(train, [&] { return listImageClasses(train); })) {
    classes.push_back(name);
    images.insert(images.end(), files.begin(), files.end());
  }
  if (classes.size() < 2)
    throw InputError("{} has only the class {}; it needs a folder for each of two or more", train.string(),
                     someOf(classes));

  const Target target{std::ssize(classes)};
  out.comment(fmt::format("Sorts images into {} classes: {}.", classes.size(), someOf(classes)));
  out.settings(std::ssize(images), target);
  out.comment(
      "Images are stretched to the input's size. For photos, add random_flip = true and random_crop = 4.");
  const Keys keys{{"type", "dir"}, {"path", out.path(train)}, {"normalize", "true"}};
  // A competition's test images have no classes, or lie in one folder such as "unknown".
  const auto heldOut = [&](const Strings& names) {
    const fs::path folder = hasParts ? part(names) : fs::path();
    const auto isClass = [&](const fs::directory_entry& entry) {
      return entry.is_directory() && std::ranges::count(classes, entry.path().filename().string()) > 0;
    };
    if (folder.empty() || std::any_of(fs::directory_iterator(folder), {}, isClass)) return fs::path(folder);
    warn(fmt::format("{} is left out, as it has no folder for any of the classes", folder.string()));
    return fs::path();
  };
  const fs::path valid = heldOut({"val", "valid", "validation"});
  const fs::path test = heldOut({"test", "testing"});
  if (valid.empty()) {
    out.splitTrainingSet(std::ssize(images), keys);
  } else {
    out.section("train_set", keys);
    out.section("valid_set", {{"type", "dir"}, {"path", out.path(valid)}});
  }
  if (!test.empty()) out.section("test_set", {{"type", "dir"}, {"path", out.path(test)}});
  out.convolutions(usualShape(images));
  out.head(target);
}

/// What one column of a table holds.
struct Cells {
  int64_t missing = 0;
  int64_t words = 0;
  int64_t truths = 0;
  bool areWhole = true;
  /// Whether each number is one more than the last, as a row's own number is.
  bool countUp = true;
  double last = 0;
  Moments numbers;
  std::string firstWord;
  /// Only until there are too many.
  std::unordered_set<std::string> distinct;

  void add(std::string_view cell) {
    const std::optional<double> number = cellNumber(cell);
    if (number) {
      areWhole = areWhole && *number == std::floor(*number);
      countUp = countUp && (numbers.count == 0 || *number == last + 1);
      numbers.add(last = *number);
    } else if (isMissing(cell)) {
      ++missing;
      return;
    } else {
      ++(toLower(cell) == "true" || toLower(cell) == "false" ? truths : words);
      if (words == 1 && firstWord.empty()) firstWord = cellText(cell);
    }
    if (std::ssize(distinct) <= mostWords)
      distinct.insert(number ? fmt::format("{}", *number + 0.0) : cellText(cell));
  }

  /// Why it cannot be a feature; null if it can.
  const char* flaw(int64_t rows) const {
    if (missing > 0) return "some of their cells have no value";
    if (words > 0 && numbers.count > 0) return "they mix words and numbers";
    if (words > 0 && std::ssize(distinct) > std::min(mostWords, (rows + 1) / 2))
      return "few of their words repeat";
    return numbers.count > 9 && areWhole && countUp ? "they only number the rows" : nullptr;
  }
};

/// As the keys of a csv data set take them: by name if that is plain, and otherwise by number.
std::string columnList(const TableLayout& table, const std::vector<size_t>& columns) {
  const auto nameOf = [&](size_t column) {
    const std::string& name = table.names[column];
    const bool isPlain = name.size() < 40 && name.find("..") == std::string::npos && name == trim(name) &&
                         name.find_first_of(",#;\"'\\\r\n") == std::string::npos &&
                         std::ranges::count(table.names, name) == 1;
    if (isPlain) return name;
    std::string number = text(static_cast<int64_t>(column) + 1);
    while (std::ranges::count(table.names, number) > 0)
      number.insert(0, "0");  // A name comes before a number.
    return number;
  };
  Strings parts;
  for (size_t first = 0, end = 1; first < columns.size(); first = end++) {
    while (end < columns.size() && columns[end] == columns[end - 1] + 1) ++end;
    if (end - first < 4 || table.names[columns[first]].ends_with('.')) end = first + 1;
    parts.push_back(nameOf(columns[first]) + (end - first > 1 ? ".." + nameOf(columns[end - 1]) : ""));
  }
  return join(parts);
}

Target targetOf(const Cells& label, int64_t rows, const std::string& name) {
  const int64_t count = std::ssize(label.distinct);
  if (count < 2) throw InputError("{} has fewer than two values; choose the labels with --labels", name);
  const bool seldomRepeat = count > std::clamp(rows / 2, mostNumberedClasses, mostWords);
  if (label.words > 0 && label.numbers.count > static_cast<double>(label.words) &&
      (seldomRepeat || (!label.areWhole && count > mostNumberedClasses))) {
    throw InputError("{} holds numbers, but also '{:.40}'; correct that, or choose the labels with --labels",
                     name, label.firstWord);
  }
  if (label.words > 0 && seldomRepeat) {
    throw InputError(
        "{} has {} different words in {} rows, too many for classes; choose the labels with --labels", name,
        count > mostWords ? "over " + text(mostWords) : text(count), rows);
  }
  const bool isClass =
      label.words + label.truths > 0 || (label.areWhole && count <= std::min(mostNumberedClasses, rows / 2));
  return {isClass ? count : 0, 1, label.numbers};
}

void forTable(Writer& out, const fs::path& path, const std::string& labels) {
  const CsvFile file(path);
  const TableLayout table = surveyTable(file, labels);
  std::vector<Cells> cells(table.names.size());
  int64_t rows = 0;
  CsvFile::Row row;
  for (CsvFile::Place place = table.firstRow; file.read(place, row); ++rows) {
    for (size_t i = 0; i < cells.size(); ++i) cells[i].add(i < row.cells.size() ? row.cells[i] : "");
  }
  const size_t label = table.columns[1][0];
  const Target target = targetOf(cells[label], rows, file.name() + ": " + table.describe(label));

  std::vector<size_t> numbers;
  std::vector<size_t> words;
  int64_t vocabulary = 0;
  std::map<std::string, Strings> leftOut;
  for (const size_t column : table.columns[0]) {
    if (const char* flaw = cells[column].flaw(rows)) {
      leftOut[flaw].push_back(table.names[column]);
    } else {
      (cells[column].words > 0 ? words : numbers).push_back(column);
      vocabulary += cells[column].words > 0 ? std::ssize(cells[column].distinct) : 0;
    }
  }
  Strings reasons;
  for (const auto& [flaw, names] : leftOut)
    reasons.push_back(fmt::format("Left out, as {}: {}.", flaw, someOf(names)));
  if (numbers.empty() && words.empty())
    throw InputError("{} has no column to learn from. {}", file.name(), join(reasons, " "));
  for (const std::string& reason : reasons) warn(reason);

  // An input that is named as a column would take that column.
  const auto inputName = [&](std::string name) {
    while (std::ranges::any_of(table.names, [&](const std::string& each) { return toLower(each) == name; }))
      name += '_';
    return name;
  };
  Strings inputs;
  if (!numbers.empty()) inputs.push_back(inputName("numbers"));
  if (!words.empty()) inputs.push_back(inputName("words"));
  out.comment(
      fmt::format("Predicts {:.80} of a table, as {}.", table.describe(label),
                  target.classes > 0 ? fmt::format("one of {} classes", target.classes) : "a number"));
  out.settings(rows, target, inputs.size() > 1 ? Keys{{"input_layers", join(inputs)}} : Keys{});
  for (const std::string& reason : reasons) out.comment(reason);
  std::vector<size_t> features = numbers;
  features.insert(features.end(), words.begin(), words.end());
  out.splitTrainingSet(rows, {{"type", "csv"},
                              {"path", out.path(path)},
                              {"header", table.firstRow.offset > file.begin().offset ? "true" : "false"},
                              {"labels", columnList(table, {label})},
                              {"features", columnList(table, features)},
                              {"normalize", "true"}});
  if (!numbers.empty())
    out.section(inputs.front(), {{"type", "input"}, {"input_shape", text(std::ssize(numbers))}});
  if (!words.empty()) {
    out.comment("The features of text, which come last. Each of their in_dim words learns out_dim numbers.");
    out.section(inputs.back(), {{"type", "embedding"},
                                {"input_shape", text(std::ssize(words))},
                                {"in_dim", text(vocabulary)},
                                {"out_dim", "8"},
                                {"flatten", "true"}});
  }
  if (inputs.size() > 1)
    out.section("features", {{"type", "concat"}, {"input_layers", join(inputs)}, {"axis", "3"}});
  out.denseLayers();
  out.head(target);
}

/// Integers in one column are classes, and so are rows that are one-hot.
Target targetOf(const Array& labels) {
  Target target{0, labels.count() / labels.shape()[0]};
  const std::vector<double> values = labels.toVector<double>();
  for (const double value : values) target.values.add(value);
  const auto [least, most] = std::ranges::minmax(values);
  const bool areIds =
      least >= 0 && std::ranges::all_of(values, [](double value) { return value == std::floor(value); });
  if (areIds && target.width == 1 && most < (isFloat(labels.dtype()) ? mostNumberedClasses : mostWords))
    target.classes = std::max<int64_t>(std::llround(most) + 1, 2);
  bool isOneHot = areIds && target.width > 1;
  for (auto row = values.begin(); isOneHot && row != values.end(); row += target.width)
    isOneHot = std::accumulate(row, row + target.width, 0.0) == 1;
  if (isOneHot) target.classes = target.width;
  return target;
}

void forArrays(Writer& out, const fs::path& path, std::string labels, bool isNpy) {
  if (const size_t at = path.string().rfind("images-idx3"); labels.empty() && at != std::string::npos)
    labels = path.string().replace(at, 11, "labels-idx1");
  if (labels.empty())
    throw InputError("{} holds only inputs; give the file of labels with --labels", path.string());
  const auto read = isNpy ? readNpy : readIdx;
  const std::optional<MappedArray> mapped = (isNpy ? mapNpy : mapIdx)(path);
  const auto [dtype, shape] = mapped ? mapped->type : read(path).type();
  const Array answers = read(labels);
  if (shape.empty() || shape.size() > 4 || shape.count() == 0 || answers.count() == 0 ||
      answers.shape().empty() || answers.shape()[0] != shape[0]) {
    throw InputError(
        "{} is {} and {} is {}; both need as many samples along the first axis, and inputs up to three more",
        path.string(), toString(shape), labels, toString(answers.shape()));
  }
  const Target target = targetOf(answers);
  if (!std::isfinite(target.values.mean)) throw InputError("{} holds NaN or infinite values", labels);
  Dims sample = shape.slice(1, shape.size());
  if (sample.size() == 3 && sample[2] <= 4 && sample[0] > 4) sample = {sample[2], sample[0], sample[1]};
  if (sample.size() == 2 && dtype == DType::u8) sample = {1, sample[0], sample[1]};

  out.comment(fmt::format("Takes samples of {} to {}.", sample.empty() ? "1" : toColonString(sample),
                          target.classes > 0 ? fmt::format("one of {} classes", target.classes) : "numbers"));
  out.settings(shape[0], target);
  out.splitTrainingSet(shape[0], {{"type", isNpy ? "npy" : "idx"},
                                  {"path", out.path(path)},
                                  {"labels", out.path(labels)},
                                  {"normalize", "true"}});
  if (sample.size() == 3) {
    out.convolutions(sample);
  } else if (sample.size() == 2) {
    out.comment("Reads each sample as a sequence: steps, and then the features of a step.");
    out.section("sequence", {{"type", "lstm"}, {"input_shape", toColonString(sample)}, {"unit", "64"}});
  } else {
    out.denseLayers({{"input_shape", text(sample.count())}});
  }
  out.head(target);
}

void forText(Writer& out, const fs::path& path) {
  const auto bytes = static_cast<int64_t>(fs::file_size(path));
  const int64_t context = std::clamp<int64_t>(bytes / 64, 8, 128);
  const std::string tokens = text(Tokenizer::bytes().size());
  out.comment(
      "A small GPT that learns to write such text, a byte at a time. Try it with `trestle generate`.");
  out.settings(bytes / context, {{"clip_grad_by_norm", "1"}}, "0.002");
  out.comment(
      "For tokens longer than a byte, run `trestle tokenize train`, and add its file as tokenizer_path.");
  out.comment("Then raise in_dim and the head's unit to its size.");
  out.splitTrainingSet(bytes / context, {{"type", "text"}, {"path", out.path(path)}});
  out.comment("input_shape is how many tokens it can look back at.");
  out.section("tokens", {{"type", "embedding"},
                         {"input_shape", text(context)},
                         {"in_dim", tokens},
                         {"out_dim", "128"},
                         {"weight_std", "0.1"}});
  out.comment("The layers whose names start with block/ come this many times.");
  out.section("block", {{"repeat", "2"}});
  out.section("block/norm1", {{"type", "rmsnorm"}});
  out.section("block/attention",
              {{"type", "transformer_attention"}, {"num_heads", "4"}, {"rotary", "halves"}});
  out.section("block/sum1", {{"type", "addition"}, {"input_layers", "block, block/attention"}});
  out.section("block/norm2", {{"type", "rmsnorm"}});
  out.section("block/mlp", {{"type", "feed_forward"}});
  out.section("block/sum2", {{"type", "addition"}, {"input_layers", "block/sum1, block/mlp"}});
  out.section("norm", {{"type", "rmsnorm"}});
  out.section("head", {{"type", "token_head"}, {"unit", tokens}, {"shared_from", "tokens"}});
  out.section("loss", {{"type", "cross_tokens"}});
}

}  // namespace

std::string starterModel(const fs::path& data, const std::string& labels, const fs::path& file) {
  if (!fs::exists(data)) throw InputError("there is no file or folder {}", data.string());
  const std::string ending = endingOf(data);
  const bool isText = ending == ".txt" || ending == ".md" || ending == ".jsonl" || ending == ".ndjson";
  const std::string name = data.filename();
  Writer out(file);
  if (fs::is_directory(data)) {
    if (!labels.empty())
      throw InputError("--labels is not for a folder of images, whose folders are the classes");
    forImages(out, data);
  } else if (isText && labels.empty()) {
    forText(out, data);
  } else if (hasTableEnding(data)) {
    forTable(out, data, labels);
  } else if (ending == ".npy" || name.find("idx") != std::string::npos ||
             name.find("ubyte") != std::string::npos) {
    forArrays(out, data, labels, ending == ".npy");
  } else {
    throw InputError(
        "{}: give a folder with a folder of images for each class, a .csv or .tsv table, a .npy or idx "
        "array, or .txt or .jsonl text without --labels",
        data.string());
  }
  return out.take();
}

}  // namespace trestle
