#include "formats/file.h"

#include <numeric>

#include "data/dataset.h"
#include "data/fit.h"

namespace trestle {
namespace {

class RecordFile final : public Dataset {
 public:
  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    const std::shared_ptr<const MappedFile> file = map();
    std::vector<Column> columns;
    std::vector<std::string> parts;
    int64_t record = 0;
    for (const Field& field : fields) {
      record += columns.emplace_back(Column::of(field, Column::Encoding::plain)).sampleBytes();
      parts.push_back(toString(field));
    }
    const int64_t size = std::ssize(file->bytes());
    if (size == 0) throw path_.error("the file is empty");
    if (file->text().starts_with("\x93NUMPY")) throw path_.error("this is a .npy file; use type = npy");
    if (record == 0 || size % record != 0) {
      throw path_.error(
          fmt::format("its {} bytes are not a whole number of records of {} bytes (float32 for {})", size,
                      record, join(parts, ", then ")));
    }

    std::vector<Rows> rows;
    const std::byte* first = file->bytes().data();
    for (const Column& column : columns) {
      rows.push_back({{file, first}, record});
      first += column.sampleBytes();
    }
    std::unique_ptr<Samples> samples = samplesInMemory(size / record, std::move(columns), std::move(rows));
    checkFirstLabels(*samples, fields);
    return samples;
  }

 private:
  /// Records of another shape can divide the file too. Their "labels" then give them away, and early.
  void checkFirstLabels(const Samples& samples, const std::vector<Field>& fields) const {
    for (size_t i = 0; i < fields.size(); ++i) {
      if (fields[i].role == Field::Role::input) continue;
      const int64_t width = fields[i].shape.count();
      std::vector<int64_t> first(
          std::clamp<int64_t>((1 << 20) / width, 1, std::min<int64_t>(samples.size(), 1024)));
      std::iota(first.begin(), first.end(), 0);
      Array labels(DType::f32, {std::ssize(first), width});
      samples.gather(first, i, labels.bytes().data());
      checkProbabilities(path_->string(), labels.values<float>(), fields[i]);
    }
  }

  std::shared_ptr<const MappedFile> map() const {
    const std::filesystem::path& path = *path_;
    try {
      return std::make_shared<const MappedFile>(path);
    } catch (const InputError& problem) {
      throw path_.error(problem.what());
    }
  }

  Property<std::filesystem::path> path_{
      this, "path", required, "The file of records. It may be larger than memory.", kinds::inputPath()};
};

const bool registered = datasetTypes().add<RecordFile>(
    "file", "nntrainer's raw records, one for each sample: every input, then every label, as float32.");

}  // namespace
}  // namespace trestle
