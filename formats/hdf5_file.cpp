#include "formats/hdf5_file.h"

#include <hdf5.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <utility>

#include "engine/library.h"
#include "engine/system.h"
#include "formats/file.h"

// The header maps some names to those of a version, so they are expanded before they are quoted.
#define TRESTLE_QUOTED(name) #name
#define TRESTLE_HDF5(name) (*find<decltype(name)>(TRESTLE_QUOTED(name)))

namespace trestle {
namespace {

constexpr size_t mostObjects = size_t{1} << 18;
constexpr size_t longestPath = 2048;

const Library& library() {
  static const Library loaded(TRESTLE_HDF5_LIBRARY);
  return loaded;
}

template <class T>
T* find(const char* name) {
  T* found = library().find<T>(name);
  if (found == nullptr) throw Error("{} has no {}", TRESTLE_HDF5_LIBRARY, name);
  return found;
}

template <class T>
T checked(T result) {
  if (result < 0) throw InputError("its HDF5 data is damaged or cut short");
  return result;
}

class Handle {
 public:
  explicit Handle(hid_t id) : id_(checked(id)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { release_(id_); }
  hid_t operator*() const { return id_; }

 private:
  decltype(&H5Idec_ref) release_ = &TRESTLE_HDF5(H5Idec_ref);
  hid_t id_;
};

/// The library is given the bytes themselves wherever it would copy them, and only reads them.
hid_t openInMemory(std::string_view bytes) {
  void* image = const_cast<char*>(bytes.data());
  H5FD_file_image_callbacks_t lending{
      .image_malloc = [](size_t, H5FD_file_image_op_t, void* own) { return own; },
      .image_memcpy = [](void* to, const void*, size_t, H5FD_file_image_op_t, void*) { return to; },
      .image_realloc = [](void*, size_t, H5FD_file_image_op_t, void*) -> void* { return nullptr; },
      .image_free = [](void*, H5FD_file_image_op_t, void*) { return 0; },
      .udata_copy = [](void* own) { return own; },
      .udata_free = [](void*) { return 0; },
      .udata = image};
  const Handle access(TRESTLE_HDF5(H5Pcreate)(TRESTLE_HDF5(H5P_CLS_FILE_ACCESS_ID_g)));
  checked(TRESTLE_HDF5(H5Pset_fapl_core)(*access, 1, false));
  checked(TRESTLE_HDF5(H5Pset_file_image_callbacks)(*access, &lending));
  checked(TRESTLE_HDF5(H5Pset_file_image)(*access, image, bytes.size()));
  constexpr unsigned readOnly = 0;  // The header's name for it calls the library.
  return TRESTLE_HDF5(H5Fopen)("/dev/null/a name that no file has", readOnly, *access);
}

/// The walk follows only hard links, and stops at any other.
std::vector<std::string> listObjects(hid_t file) {
  struct Walk {
    std::vector<std::string> paths;
    std::exception_ptr failure;
  } walk;
  const auto visit = [](hid_t /*group*/, const char* name, const H5L_info_t* link, void* data) -> herr_t {
    Walk& own = *static_cast<Walk*>(data);
    try {
      const std::string& path = own.paths.emplace_back(name);
      if (link->type != H5L_TYPE_HARD)
        throw InputError("{:.200} is a link to somewhere else, and links are not followed", path);
      if (path.size() > longestPath || own.paths.size() > mostObjects)
        throw InputError("it has over {} objects, or a path of over {} bytes", mostObjects, longestPath);
      return 0;
    } catch (...) {
      own.failure = std::current_exception();  // It must not pass through the C library.
      return 1;
    }
  };
  checked(TRESTLE_HDF5(H5Lvisit)(file, H5_INDEX_NAME, H5_ITER_INC, visit, &walk));
  if (walk.failure) std::rethrow_exception(walk.failure);
  return std::move(walk.paths);
}

std::string readText(hid_t object, const std::string& name, int64_t fileBytes) {
  const Handle attribute(TRESTLE_HDF5(H5Aopen)(object, name.c_str(), H5P_DEFAULT));
  const Handle type(TRESTLE_HDF5(H5Aget_type)(*attribute));
  const Handle space(TRESTLE_HDF5(H5Aget_space)(*attribute));
  const size_t size = TRESTLE_HDF5(H5Tget_size)(*type);
  if (TRESTLE_HDF5(H5Tget_class)(*type) != H5T_STRING || std::cmp_greater(size, fileBytes) ||
      TRESTLE_HDF5(H5Sget_simple_extent_npoints)(*space) != 1)
    throw InputError("its attribute {} is not a text", name);
  if (checked(TRESTLE_HDF5(H5Tis_variable_str)(*type)) == 0) {
    std::string text(size, '\0');
    checked(TRESTLE_HDF5(H5Aread)(*attribute, *type, text.data()));
    return text.substr(0, text.find('\0'));
  }
  char* text = nullptr;
  checked(TRESTLE_HDF5(H5Aread)(*attribute, *type, static_cast<void*>(&text)));
  const std::unique_ptr<char, decltype(&H5free_memory)> owner(text, &TRESTLE_HDF5(H5free_memory));
  return text == nullptr ? "" : text;
}

/// Nothing for whole numbers, such as the state of a random generator. `budget` is the bytes that the file
/// has left to hold values.
std::optional<Array> readArray(hid_t set, int64_t& budget) {
  // First, since even the shape of a virtual data set may come from other files.
  const Handle creation(TRESTLE_HDF5(H5Dget_create_plist)(set));
  if (TRESTLE_HDF5(H5Pget_layout)(*creation) == H5D_VIRTUAL ||
      TRESTLE_HDF5(H5Pget_external_count)(*creation) != 0)
    throw InputError("its values are in other files, which are not opened");
  if (TRESTLE_HDF5(H5Pget_nfilters)(*creation) != 0)
    throw InputError("it is compressed or filtered; undo that with: h5repack -f NONE IN.h5 OUT.h5");

  const Handle type(TRESTLE_HDF5(H5Dget_type)(set));
  const H5T_class_t kind = TRESTLE_HDF5(H5Tget_class)(*type);
  if (kind == H5T_INTEGER) return std::nullopt;
  const auto each = static_cast<int64_t>(TRESTLE_HDF5(H5Tget_size)(*type));
  if (kind != H5T_FLOAT || each < 2 || each > 8) throw InputError("it is not float16, float32 or float64");
  const Handle space(TRESTLE_HDF5(H5Dget_space)(set));
  std::array<hsize_t, H5S_MAX_RANK> sizes{};
  const int rank = checked(TRESTLE_HDF5(H5Sget_simple_extent_dims)(*space, sizes.data(), nullptr));
  Dims shape;
  for (int axis = 0; axis < rank; ++axis) shape.push_back(checked(static_cast<int64_t>(sizes[axis])));
  const int64_t bytes = shape.count() * each;
  budget -= bytes;
  if (budget < 0 || TRESTLE_HDF5(H5Dget_storage_size)(set) < static_cast<hsize_t>(bytes))
    throw InputError("it is {}, which is more than the file holds", toString(shape));
  Array values(DType::f32, shape);
  if (bytes == 0) return values;
  checked(TRESTLE_HDF5(H5Dread)(set, TRESTLE_HDF5(H5T_NATIVE_FLOAT_g), H5S_ALL, H5S_ALL, H5P_DEFAULT,
                                values.bytes().data()));
  return values;
}

/// What the child sends: this, then a name and a body.
struct Record {
  enum Kind : uint8_t { array, text, refusal, end };

  Kind kind = end;
  size_t nameBytes = 0;
  size_t bodyBytes = 0;
  Dims shape;
};

void send(std::FILE* out, Record::Kind kind, std::string_view name, std::span<const std::byte> body = {},
          const Dims& shape = {}) {
  const Record record{kind, name.size(), body.size(), shape};
  std::fwrite(&record, sizeof record, 1, out);
  std::fwrite(name.data(), 1, name.size(), out);
  if (!body.empty()) std::fwrite(body.data(), 1, body.size(), out);
}

void sendContents(std::FILE* out, std::string_view bytes, const std::vector<std::string>& attributes,
                  const std::vector<std::string>& skipped) {
  checked(TRESTLE_HDF5(H5open)());
  TRESTLE_HDF5(H5Eset_auto2)(H5E_DEFAULT, nullptr, nullptr);
  const Handle file(openInMemory(bytes));
  int64_t budget = std::ssize(bytes);
  std::vector<std::string> names = listObjects(*file);
  names.emplace_back();
  for (const std::string& name : names) {
    if (std::ranges::count(skipped, name.substr(0, name.find('/'))) > 0) continue;
    const Handle object(TRESTLE_HDF5(H5Oopen)(*file, ("/" + name).c_str(), H5P_DEFAULT));
    if (TRESTLE_HDF5(H5Iget_type)(*object) == H5I_DATASET) {
      if (const auto values = namingFile(name, [&] { return readArray(*object, budget); }))
        send(out, Record::array, name, values->bytes(), values->shape());
      continue;
    }
    for (const std::string& attribute : attributes) {
      if (checked(TRESTLE_HDF5(H5Aexists)(*object, attribute.c_str())) == 0) continue;
      const std::string text = readText(*object, attribute, std::ssize(bytes));
      budget -= std::ssize(text);
      if (budget < 0) throw InputError("its attributes are more than the file holds");
      send(out, Record::text, fmt::format("{}@{}", name, attribute), std::as_bytes(std::span(text)));
    }
  }
}

Hdf5File receive(std::FILE* in) {
  const auto take = [&](void* to, size_t size) {
    checked(size == 0 || std::fread(to, size, 1, in) == 1 ? 0 : -1);
  };
  Hdf5File contents;
  while (true) {
    Record record;
    take(&record, sizeof record);
    std::string name(record.nameBytes, '\0');
    take(name.data(), name.size());
    if (record.kind == Record::end) return contents;
    if (record.kind == Record::refusal) throw InputError("{}", name);
    if (record.kind == Record::text) {
      take(contents.texts[name].assign(record.bodyBytes, '\0').data(), record.bodyBytes);
    } else {
      Array& values = contents.arrays[name] = Array(DType::f32, record.shape);
      take(values.bytes().data(), values.bytes().size());
    }
  }
}

}  // namespace

Hdf5File readHdf5(std::string_view bytes, const std::vector<std::string>& attributes,
                  const std::vector<std::string>& skipped) {
  library();  // Loading a library is not safe after a fork.
  Hdf5File contents;
  // Some damaged files crash the library.
  os::pipeFromChild(
      20 + (std::ssize(bytes) >> 24),
      [&](std::FILE* out) {
        try {
          sendContents(out, bytes, attributes, skipped);
          send(out, Record::end, "");
        } catch (const Error& problem) {
          send(out, Record::refusal, problem.what());
        }
      },
      [&](std::FILE* in) { contents = receive(in); });
  return contents;
}

}  // namespace trestle
