#include "formats/pickle.h"

#include <unordered_map>

#include "formats/utf8.h"

namespace trestle {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

/// Of instructions and of items that are copied. A tensor takes about 40.
constexpr int64_t mostWork = int64_t{1} << 22;
constexpr size_t longestGlobal = 200;
constexpr std::string_view orderedDict = "collections.OrderedDict";

InputError damaged() { return InputError("its pickle is damaged"); }

}  // namespace

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, ByteReader& in, bool (*allowed)(std::string_view))
      : pickle_(pickle), in_(in), allowed_(allowed) {}

  const Value* run() {
    for (auto code = in_.number<uint8_t>(); code != '.'; code = in_.number<uint8_t>()) {
      spend(1);
      if (!readPlain(code) && !readContainer(code) && !readReference(code))
        throw InputError(
            "its pickle is damaged, or holds more than tensors and plain containers (code 0x{:02x})", code);
    }
    return pop();
  }

 private:
  void spend(size_t work) {
    work_ += static_cast<int64_t>(work);
    if (work_ > mostWork) throw InputError("its pickle is past the limit of {} instructions", mostWork);
  }

  void push(Value value) { stack_.push_back(&pickle_.values_.emplace_back(std::move(value))); }
  void pushText(uint64_t bytes) { push({.kind = Kind::text, .text = in_.take(bytes)}); }

  Value* top() const {
    if (stack_.empty()) throw damaged();
    return stack_.back();
  }
  Value* pop() {
    Value* value = top();
    stack_.pop_back();
    return value;
  }
  std::vector<const Value*> pop(size_t count) {
    if (count > stack_.size()) throw damaged();
    std::vector<const Value*> items(stack_.end() - static_cast<int64_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  size_t sinceMark() {
    if (marks_.empty() || marks_.back() > stack_.size()) throw damaged();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void extend(Kind kind, size_t count) {
    const std::vector<const Value*> items = pop(count);
    if (top()->kind != kind || (kind == Kind::mapping && count % 2 != 0)) throw damaged();
    top()->items.insert(top()->items.end(), items.begin(), items.end());
  }

  void pushLong(std::string_view bytes) {
    int64_t number = !bytes.empty() && static_cast<int8_t>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&number, bytes.data(), std::min(bytes.size(), sizeof number));
    push({bytes.size() > sizeof number ? Kind::other : Kind::integer, number});
  }

  std::string_view line() {
    const std::string_view text = in_.take(in_.rest().substr(0, longestGlobal).find('\n'));
    in_.take(1);
    return text;
  }

  void pushGlobal(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > longestGlobal) throw damaged();
    const std::string& global = pickle_.globals_.emplace_back(fmt::format("{}.{}", module, name));
    if (global != orderedDict && !allowed_(global)) {
      throw InputError(
          "it needs the Python object {}, and only tensors and plain containers are read; save a "
          "state_dict()",
          validUtf8Start(global));
    }
    push({.kind = Kind::global, .text = global});
  }

  void call(const Value& function, const Value& arguments) {
    if (function.kind != Kind::global || arguments.kind != Kind::sequence) throw damaged();
    spend(arguments.items.size());
    if (function.text != orderedDict) {
      push({.kind = Kind::call, .text = function.text, .items = arguments.items});
      return;
    }
    push({Kind::mapping});
    if (arguments.items.empty()) return;
    // Python 2 gave the pairs at once.
    spend(arguments.items[0]->items.size());
    for (const Value* pair : arguments.items[0]->items) {
      if (pair->items.size() != 2) throw damaged();
      top()->items.insert(top()->items.end(), pair->items.begin(), pair->items.end());
    }
  }

  void recall(uint32_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) throw damaged();
    stack_.push_back(found->second);
  }
  void remember(uint32_t key) { memo_[key] = top(); }

  // The comments have the names that Python's pickletools gives the codes.
  // clang-format off
  bool readPlain(uint8_t code) {
    switch (code) {
      case 0x80: in_.take(1); break;                                  // PROTO
      case 0x95: in_.take(8); break;                                  // FRAME
      case 'N': push({}); break;                                      // NONE
      case 'G': in_.take(8); push({}); break;                         // BINFLOAT
      case 0x88: push({Kind::integer, 1}); break;                     // NEWTRUE
      case 0x89: push({Kind::integer, 0}); break;                     // NEWFALSE
      case 'K': push({Kind::integer, in_.number<uint8_t>()}); break;  // BININT1
      case 'M': push({Kind::integer, in_.number<uint16_t>()}); break; // BININT2
      case 'J': push({Kind::integer, in_.number<int32_t>()}); break;  // BININT
      case 0x8a: pushLong(in_.take(in_.number<uint8_t>())); break;    // LONG1
      case 0x8c: case 'U': case 'C':                                  // SHORT_BINUNICODE, -STRING, -BYTES
        pushText(in_.number<uint8_t>()); break;
      case 'X': case 'T': case 'B':                                   // BINUNICODE, -STRING, -BYTES
        pushText(in_.number<uint32_t>()); break;
      default: return false;
    }
    return true;
  }

  bool readContainer(uint8_t code) {
    switch (code) {
      case '(': marks_.push_back(stack_.size()); break;                          // MARK
      case ')': case ']': case 0x8f: push({Kind::sequence}); break;              // EMPTY_TUPLE, -LIST, -SET
      case '}': push({Kind::mapping}); break;                                    // EMPTY_DICT
      case 't': push({.kind = Kind::sequence, .items = pop(sinceMark())}); break; // TUPLE
      case 0x85: case 0x86: case 0x87:                                           // TUPLE1 to TUPLE3
        push({.kind = Kind::sequence, .items = pop(code - 0x84)}); break;
      case 'a': extend(Kind::sequence, 1); break;                                // APPEND
      case 'e': case 0x90: extend(Kind::sequence, sinceMark()); break;           // APPENDS, ADDITEMS
      case 's': extend(Kind::mapping, 2); break;                                 // SETITEM
      case 'u': extend(Kind::mapping, sinceMark()); break;                       // SETITEMS
      case 'b': pop(); extend(Kind::mapping, 0); break;                          // BUILD: a dict's attributes
      default: return false;
    }
    return true;
  }

  bool readReference(uint8_t code) {
    switch (code) {
      case 'q': remember(in_.number<uint8_t>()); break;                 // BINPUT
      case 'r': remember(in_.number<uint32_t>()); break;                // LONG_BINPUT
      case 0x94: remember(memo_.size()); break;                         // MEMOIZE
      case 'h': recall(in_.number<uint8_t>()); break;                   // BINGET
      case 'j': recall(in_.number<uint32_t>()); break;                  // LONG_BINGET
      case 'Q': push({.kind = Kind::outside, .items = pop(1)}); break;  // BINPERSID
      case 'c': { const auto module = line(); pushGlobal(module, line()); break; }                 // GLOBAL
      case 0x93: { const auto parts = pop(2); pushGlobal(parts[0]->text, parts[1]->text); break; } // STACK_GLOBAL
      case 'R': { const auto parts = pop(2); call(*parts[0], *parts[1]); break; }                  // REDUCE
      default: return false;
    }
    return true;
  }
  // clang-format on

  Pickle& pickle_;
  ByteReader& in_;
  bool (*allowed_)(std::string_view);
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint32_t, Value*> memo_;
  int64_t work_ = 0;
};

Pickle::Pickle(ByteReader& in, bool (*allowed)(std::string_view))
    : root_(Machine(*this, in, allowed).run()) {}

}  // namespace trestle
