// The binary versions of CIFAR-10 and CIFAR-100: records of one or two class bytes, then a 3:32:32 image.
#include <cstring>

#include "data/arrays.h"
#include "data/classes.h"
#include "data/images.h"
#include "engine/system.h"
#include "formats/file.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

constexpr int64_t imageBytes = int64_t{3} * 32 * 32;

/// Which of a record's class bytes is the label, and the file that names its classes.
struct Layout {
  int64_t classBytes;
  int64_t label;
  int64_t classes;
  const char* namesFile;

  int64_t recordBytes() const { return classBytes + imageBytes; }
};

/// Each file, under the number of the first sample after it.
using Files = std::map<int64_t, std::unique_ptr<MappedFile>>;

class Records final : public Samples {
 public:
  Records(Files files, const Layout& layout, std::vector<Column> columns)
      : Samples(files.rbegin()->first, std::move(columns)), files_(std::move(files)), layout_(layout) {}

 private:
  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    const auto& [end, file] = *files_.upper_bound(index);
    const std::span<const std::byte> record = file->bytes().last((end - index) * layout_.recordBytes());
    if (column == 0) {
      std::memcpy(out.data(), &record[layout_.classBytes], imageBytes);
    } else {
      writeClass(std::to_integer<int>(record[layout_.label]), columns()[column], out);
    }
  }

  Files files_;
  Layout layout_;
};

/// The files that a name with a * stands for, sorted. Any other path stands for itself.
std::vector<fs::path> expand(const fs::path& pattern) {
  std::vector<fs::path> matches;
  std::error_code ignored;
  const std::string wanted = pattern.filename().string();
  if (wanted.find('*') == std::string::npos) return {pattern};
  for (const auto& entry : fs::directory_iterator(fs::absolute(pattern).parent_path(), ignored)) {
    const std::string name = entry.path().filename().string();
    const bool isHidden = name.starts_with('.') && !wanted.starts_with('.');
    if (!isHidden && os::matches(wanted, name)) matches.push_back(pattern.parent_path() / name);
  }
  if (matches.empty()) throw InputError("no file matches '{}'", pattern.string());
  std::ranges::sort(matches);
  return matches;
}

void checkRecords(const MappedFile& file, const Layout& layout) {
  const int64_t size = std::ssize(file.bytes());
  if (size == 0 || size % layout.recordBytes() != 0) {
    throw InputError(
        "its {} bytes are not a whole number of records of {}; it must be of the binary version, unpacked",
        size, layout.recordBytes());
  }
  for (int64_t at = layout.label; at < size; at += layout.recordBytes()) {
    if (const int number = std::to_integer<int>(file.bytes()[at]); number >= layout.classes)
      throw InputError("record {} has the class {}, but there are {}", at / layout.recordBytes(), number,
                       layout.classes);
  }
}

std::vector<std::string> namesBeside(const fs::path& file, const Layout& layout) {
  const fs::path path = file.parent_path() / layout.namesFile;
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return {};
  std::vector<std::string> names = split(readFile(path, 1 << 20), '\n');
  std::erase(names, "");
  if (std::ssize(names) != layout.classes)
    throw InputError("{} names {} classes, not {}", path.string(), names.size(), layout.classes);
  return names;
}

class Cifar10 : public Dataset {
 public:
  bool hasNames() const override { return true; }

  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    const ArrayFiles::Paths& patterns = *paths_;
    try {
      return openFiles(patterns, fields, layout());
    } catch (const InputError& problem) {
      throw paths_.error(problem.what());
    }
  }

 private:
  virtual Layout layout() const { return {1, 0, 10, "batches.meta.txt"}; }

  static std::unique_ptr<Samples> openFiles(const ArrayFiles::Paths& patterns,
                                            const std::vector<Field>& fields, const Layout& layout) {
    checkImageFields(fields);
    if (fields[0].shape != Dims{3, 32, 32} && fields[0].shape != Dims{1, 1, imageBytes})
      throw InputError("its images of 3:32:32 do not fit {}", toString(fields[0]));
    std::vector<Column> columns{Column::of(fields[0], Column::Encoding::pixels)};
    if (fields.size() > 1) {
      if (fields[1].shape[-1] < layout.classes)
        throw InputError("its {} classes do not fit {}", layout.classes, toString(fields[1]));
      columns.push_back(classColumn(fields[1]));
    }
    Files files;
    int64_t count = 0;
    for (const fs::path& pattern : patterns) {
      for (const fs::path& path : expand(pattern)) {
        auto file = std::make_unique<MappedFile>(path);
        namingFile(path, [&] { checkRecords(*file, layout); });
        count += std::ssize(file->bytes()) / layout.recordBytes();
        files[count] = std::move(file);
      }
    }
    auto samples = std::make_unique<Records>(std::move(files), layout, std::move(columns));
    if (fields.size() > 1) samples->names[1].classes = namesBeside(patterns[0], layout);
    return samples;
  }

  Property<ArrayFiles::Paths> paths_{
      this, "path", required, "The .bin files. A * in a name stands for any text.", ArrayFiles::paths()};
};

class Cifar100 final : public Cifar10 {
  Layout layout() const override {
    return *coarse_ ? Layout{2, 0, 20, "coarse_label_names.txt"} : Layout{2, 1, 100, "fine_label_names.txt"};
  }

  Property<bool> coarse_{this, "coarse", "false", "Takes the 20 groups as the classes.", kinds::boolean()};
};

const bool registered = datasetTypes().add<Cifar10>("cifar10", "The binary version of CIFAR-10.") &&
                        datasetTypes().add<Cifar100>("cifar100", "The binary version of CIFAR-100.");

}  // namespace
}  // namespace trestle
