// Python's pickles, read as data. Nothing that one names is looked up or called: a call is only recorded.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "formats/byte_reader.h"

namespace trestle {

class Pickle {
 public:
  struct Value {
    enum class Kind : uint8_t {
      other,     ///< None, a float, or an integer past 64 bits.
      integer,   ///< Or a bool.
      text,      ///< Or bytes.
      sequence,  ///< A tuple, a list or a set.
      mapping,   ///< A dict or an OrderedDict. Its items are keys and values in turn.
      global,    ///< Its text is "module.name".
      call,      ///< The same, and its items are the arguments.
      outside,   ///< Its one item is the id of something that is kept elsewhere.
    };

    Kind kind = Kind::other;
    int64_t number = 0;
    std::string_view text;
    /// They may lead back to this one.
    std::vector<const Value*> items;
  };

  /// Reads one pickle, whose bytes must outlive this. A global that is not `allowed` is refused by name.
  Pickle(ByteReader& in, bool (*allowed)(std::string_view global));
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;
  ~Pickle() = default;

  const Value& root() const { return *root_; }

 private:
  class Machine;

  std::deque<Value> values_;
  std::deque<std::string> globals_;
  const Value* root_ = nullptr;
};

}  // namespace trestle
