#include "formats/torch_file.h"

#include "formats/mapped_zip.h"
#include "formats/pickle.h"
#include "formats/utf8.h"

namespace trestle {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;
using namespace std::string_view_literals;

constexpr int mostDepth = 32;
constexpr size_t longestName = 1024;
/// A pickle can reach one container in many ways, and one element from many tensors.
constexpr int64_t mostValues = int64_t{1} << 19;
constexpr int64_t spareBytes = int64_t{64} << 20;

constexpr auto legacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv;
constexpr auto rebuildsParameter = "torch._utils._rebuild_parameter"sv;

/// Null unless it names a class of storage.
const ElementFormat* formatOf(std::string_view global) {
  static const std::map<std::string_view, std::string_view> names{
      {"torch.FloatStorage", "F32"},     {"torch.DoubleStorage", "F64"}, {"torch.HalfStorage", "F16"},
      {"torch.BFloat16Storage", "BF16"}, {"torch.LongStorage", "I64"},   {"torch.IntStorage", "I32"},
      {"torch.ShortStorage", "I16"},     {"torch.CharStorage", "I8"},    {"torch.ByteStorage", "U8"},
      {"torch.BoolStorage", "BOOL"}};
  const auto found = names.find(global);
  return found == names.end()
             ? nullptr
             : &*std::ranges::find(elementFormats(), found->second, &ElementFormat::safetensors);
}

/// Plain values that a pickle writes as calls. A training script saves them beside its weights: a schedule's
/// milestones are a Counter.
bool isPlainValue(std::string_view global) {
  constexpr std::array names{"collections.Counter"sv, "__builtin__.set"sv, "builtins.set"sv,
                             "_codecs.encode"sv,      "torch.Size"sv,      "torch.device"sv};
  return std::ranges::count(names, global) > 0;
}

bool isAllowed(std::string_view global) {
  return formatOf(global) != nullptr || isPlainValue(global) || global == rebuildsParameter ||
         global == "torch._utils._rebuild_tensor" || global == "torch._utils._rebuild_tensor_v2";
}

const Value& itemOf(const Value& value, size_t index, Kind kind) {
  if (index >= value.items.size() || value.items[index]->kind != kind)
    throw InputError("its record of a tensor is damaged");
  return *value.items[index];
}

int64_t sizeIn(const Value& value, size_t index) {
  const int64_t size = itemOf(value, index, Kind::integer).number;
  if (size < 0) throw InputError("a tensor has a size, a stride or an offset of {}", size);
  return size;
}

Dims sizesOf(const Value& list) {
  Dims sizes;
  for (size_t i = 0; i < list.items.size(); ++i) sizes.push_back(sizeIn(list, i));
  return sizes;
}

/// A tensor as the pickle has it. Offsets and strides count elements.
struct View {
  std::string_view storage;
  const ElementFormat* format;
  int64_t offset;
  Dims shape;
  Dims strides;
};

View viewOf(const Value& call) {
  const Value& tensor = call.text == rebuildsParameter ? itemOf(call, 0, Kind::call) : call;
  // "storage", its class, its key, its device, its size, and in the old layout the part of it that is meant.
  const Value& id = itemOf(itemOf(tensor, 0, Kind::outside), 0, Kind::sequence);
  const View view{itemOf(id, 2, Kind::text).text, formatOf(itemOf(id, 1, Kind::global).text),
                  sizeIn(tensor, 1), sizesOf(itemOf(tensor, 2, Kind::sequence)),
                  sizesOf(itemOf(tensor, 3, Kind::sequence))};
  if (view.format == nullptr || view.shape.size() != view.strides.size())
    throw InputError("its record of a tensor is damaged");
  if (id.items.size() > 5 && id.items[5]->kind != Kind::other)
    throw InputError("it has a view of a storage, as before PyTorch 0.4; load it and save it again");
  if (tensor.items.size() > 6 && !tensor.items[6]->items.empty())
    throw InputError("a tensor is marked as negated or conjugate; clone it before saving");
  return view;
}

class Walk {
 public:
  explicit Walk(const Value& root) { visit(root, "", 0); }

  std::map<std::string, View> views;

 private:
  void visit(const Value& value, const std::string& name, int depth) {
    if (depth > mostDepth || ++visited_ > mostValues || name.size() > longestName)
      throw InputError("it is past the limits of {} values, {} levels, or {} bytes in a name", mostValues,
                       mostDepth, longestName);
    if (value.kind == Kind::call && !isPlainValue(value.text)) {
      if (validUtf8Start(name).size() != name.size()) throw InputError("the name of a tensor is not UTF-8");
      if (!views.emplace(name, viewOf(value)).second) throw InputError("two tensors have the name {}", name);
    }
    const std::string prefix = depth == 0 ? "" : name + ".";
    for (size_t i = 0; value.kind == Kind::sequence && i < value.items.size(); ++i)
      visit(*value.items[i], prefix + std::to_string(i), depth + 1);
    for (size_t i = 0; value.kind == Kind::mapping && i < value.items.size(); i += 2) {
      const Value& key = *value.items[i];
      visit(*value.items[i + 1],
            prefix + (key.kind == Kind::integer ? std::to_string(key.number) : std::string(key.text)),
            depth + 1);
    }
  }

  int64_t visited_ = 0;
};

struct Contents {
  std::map<std::string, View> views;
  /// By their keys.
  std::map<std::string_view, std::string_view> storages;
};

InputError bigEndian() { return InputError("it was saved on a big-endian machine"); }

Contents readZip(std::string_view file) {
  // Its code is compressed, so its entries cannot be mapped; the list of their names is at the end.
  if (file.substr(file.size() - std::min(file.size(), size_t{1} << 16)).find("/constants.pkl") !=
      std::string_view::npos) {
    throw InputError(
        "it is a TorchScript program; save a state_dict(), or convert it to ONNX, with your path and input "
        "shape: python -c \"import torch; torch.onnx.export(torch.jit.load('model.pt'), torch.zeros(1, 3, "
        "224, 224), 'model.onnx', dynamo=False)\"");
  }
  const std::map<std::string_view, std::string_view> entries = mapZip(file);
  Contents contents;
  std::string_view pickle;
  for (const auto& [path, bytes] : entries) {
    // All are in one folder, which is named after the file as it was saved.
    const std::string_view name = path.substr(path.find('/') + 1);
    if (name == "data.pkl") pickle = bytes;
    if (name == "byteorder" && bytes != "little") throw bigEndian();
    if (name.starts_with("data/")) contents.storages[name.substr(5)] = bytes;
  }
  if (pickle.empty()) throw InputError("it is a zip file, but not PyTorch's: it has no data.pkl");
  ByteReader in(pickle);
  contents.views = Walk(Pickle(in, isAllowed).root()).views;
  return contents;
}

/// Five pickles, and then each storage after its number of elements.
Contents readLegacy(std::string_view file) {
  ByteReader in(file);
  const Pickle magic(in, isAllowed);
  const Pickle version(in, isAllowed);
  const Pickle machine(in, isAllowed);
  const std::vector<const Value*>& facts = machine.root().items;
  for (size_t i = 0; i + 1 < facts.size(); i += 2) {
    if (facts[i]->text == "little_endian" && facts[i + 1]->number == 0) throw bigEndian();
  }
  Contents contents{Walk(Pickle(in, isAllowed).root()).views};
  std::map<std::string_view, int> elementBytes;
  for (const auto& [name, view] : contents.views) elementBytes[view.storage] = view.format->bytes;
  const Pickle keys(in, isAllowed);
  for (const Value* key : keys.root().items) {
    if (!elementBytes.contains(key->text)) throw InputError("it has a storage that no tensor uses");
    contents.storages[key->text] = in.take(in.number<uint64_t>(), elementBytes[key->text]);
  }
  return contents;
}

/// The storage from the view's first element on. Throws unless it has them all.
std::span<const std::byte> elementsOf(const View& view, std::string_view storage) {
  if (view.shape.count() == 0) return {};
  int64_t room = (std::ssize(storage) / view.format->bytes) - 1 - view.offset;
  for (int axis = 0; room >= 0 && axis < view.shape.size(); ++axis) {
    const int64_t steps = view.shape[axis] - 1;
    room = steps > 0 && view.strides[axis] > room / steps ? -1 : room - (steps * view.strides[axis]);
  }
  if (room < 0) throw InputError("its storage is missing, or too small");
  return std::as_bytes(std::span(storage)).subspan(view.offset * view.format->bytes);
}

/// `budget` is how many bytes may still be copied.
StoredTensor tensorOf(const View& view, std::string_view storage,
                      const std::shared_ptr<const MappedFile>& file, int64_t& budget) {
  const std::span<const std::byte> elements = elementsOf(view, storage);
  const int64_t each = view.format->bytes;
  const int64_t bytes = view.shape.count() * each;
  if (bytes == 0 || sameLayout(view.shape, view.strides, denseStrides(view.shape)))
    return {view.format, view.shape, elements.first(bytes), file};
  budget -= bytes;
  if (budget < 0) throw InputError("it repeats elements, to many times the size of the file");
  const auto owner =
      std::make_shared<std::pair<std::shared_ptr<const MappedFile>, std::vector<std::byte>>>(file, bytes);
  Dims index = Dims::filled(view.shape.size(), 0);
  for (int64_t at = 0; at < bytes; at += each, advance(index, view.shape))
    std::memcpy(&owner->second[at], &elements[dot(index, view.strides) * each], each);
  // Whoever holds the file then holds the copy too.
  return {view.format, view.shape, owner->second, {owner, file.get()}};
}

}  // namespace

std::map<std::string, StoredTensor> mapTorchFile(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  return namingFile(path, [&] {
    const std::string_view text = file->text();
    const bool isZip = text.starts_with("PK\3\4");
    if (text.starts_with("version https://git-lfs"))
      throw InputError("it is only a Git LFS pointer; fetch the file with `git lfs pull`");
    if (!isZip && text.substr(0, 32).find(legacyMagic) == std::string_view::npos)
      throw InputError("it is not a file that torch.save wrote");
    Contents contents = isZip ? readZip(text) : readLegacy(text);
    std::map<std::string, StoredTensor> tensors;
    int64_t budget = (4 * std::ssize(text)) + spareBytes;
    for (const auto& [name, view] : contents.views) {
      try {
        tensors.emplace(name, tensorOf(view, contents.storages[view.storage], file, budget));
      } catch (const InputError& problem) {
        throw InputError("the tensor {}: {}", name, problem.what());
      }
    }
    return tensors;
  });
}

}  // namespace trestle
