// Typed settings. One declaration gives a key its parser, checks, error messages and reference entry:
//
//   Property<int64_t> unit{this, "unit", required, "Width of the output.", kinds::integer(1)};
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "formats/description.h"
#include "graph/dims.h"
#include "graph/error.h"

namespace trestle {

/// A way to read text as a T.
template <class T>
struct Kind {
  /// Completes "expected ...": "a whole number, at least 1".
  std::string expected;
  /// Returns nothing if the text is not what is expected, or throws InputError to say more.
  std::function<std::optional<T>(const Setting&)> parse;
};

namespace kinds {

/// Which ends of a range are allowed.
enum class Ends : uint8_t { both, low, high, neither };
constexpr int64_t largest = int64_t{1} << 40;
constexpr double unbounded = 1e38;

Kind<bool> boolean();
Kind<int64_t> integer(int64_t low, int64_t high = largest);
Kind<double> number(double low = -unbounded, double high = unbounded, Ends ends = Ends::both);
/// Any text, in lower case.
Kind<std::string> name();
Kind<std::string> oneOf(std::vector<std::string> choices);
/// The same, but nntrainer's quantised types are refused as such.
Kind<std::string> tensorType(std::vector<std::string> choices);
/// C:H:W from `W`, `H:W`, `C:H:W` or `B:C:H:W`; the B is dropped.
Kind<Dims> shape();
/// Two whole numbers, for height and width.
Kind<Dims> pair(int64_t low);
/// A file to write: relative to the model file's folder.
Kind<std::filesystem::path> outputPath();
/// A file to read: relative to the model file's folder if it is there, else to the current one.
Kind<std::filesystem::path> inputPath();

/// Items between commas.
template <class T>
Kind<std::vector<T>> listOf(const Kind<T>& item) {
  return {"a list with commas, each " + item.expected,
          [item](const Setting& setting) -> std::optional<std::vector<T>> {
            std::vector<T> items;
            for (std::string& text : split(setting.value, ',')) {
              std::optional<T> value = item.parse({setting.key, std::move(text), setting.origin});
              if (!value) return std::nullopt;
              items.push_back(*std::move(value));
            }
            return items;
          }};
}

}  // namespace kinds

/// What a property is when no one sets it: text to parse, `required`, or `unset`.
struct Default {
  Default(const char* text, bool required = false)
      : text(text), required(required) {}  // NOLINT(*-explicit-*)
  std::string text;
  bool required;
};
inline const Default required{"", true};
inline const Default unset{""};

class Configurable;

class PropertyBase {
 public:
  PropertyBase(Configurable* owner, std::string key, Default fallback, std::string help,
               std::string expected);
  PropertyBase(const PropertyBase&) = delete;
  PropertyBase& operator=(const PropertyBase&) = delete;
  virtual ~PropertyBase() = default;

  const std::string key;
  const Default fallback;
  const std::string help;
  const std::string expected;

  /// The setting that gave the value; null while it has its default.
  const Setting* given() const { return given_ ? &*given_ : nullptr; }
  void set(const Setting& setting);
  /// From now on `set` throws: the value has been built into a model, and a change would be ignored.
  void lock() { locked_ = true; }
  /// An error about the value, with its place: "m.ini:4: [fc] unit = 3: <problem>".
  InputError error(const std::string& problem) const;
  [[noreturn]] void throwMissing() const;

 protected:
  virtual bool parse(const Setting& setting) = 0;

 private:
  InputError error(const Setting& setting, const std::string& problem) const;

  Configurable* owner_;
  std::optional<Setting> given_;
  bool locked_ = false;
};

template <class T>
class Property final : public PropertyBase {
 public:
  Property(Configurable* owner, std::string key, const Default& fallback, std::string help, Kind<T> kind)
      : PropertyBase(owner, std::move(key), fallback, std::move(help), kind.expected),
        parse_(std::move(kind.parse)) {
    if (!fallback.text.empty()) value_ = parse_({this->key, fallback.text, {}});
  }

  /// Whether it has a value, given or by default.
  bool has() const { return value_.has_value(); }
  /// Throws InputError if it has none.
  const T& operator*() const {
    if (!value_) throwMissing();
    return *value_;
  }
  const T* operator->() const { return &**this; }
  T valueOr(T other) const { return value_.value_or(std::move(other)); }

 private:
  bool parse(const Setting& setting) override {
    std::optional<T> value = parse_(setting);
    if (!value) return false;
    value_ = std::move(value);
    return true;
  }

  std::function<std::optional<T>(const Setting&)> parse_;
  std::optional<T> value_;
};

/// The owner of properties: a layer, an optimizer, a schedule, a data set or a model.
class Configurable {
 public:
  Configurable() = default;
  Configurable(const Configurable&) = delete;
  Configurable& operator=(const Configurable&) = delete;
  virtual ~Configurable() = default;

  /// The name it was created under, such as "conv2d".
  const std::string& getType() const { return type_; }
  /// Takes "key=value" strings.
  void setProperty(const std::vector<std::string>& settings);
  /// The value as text, given or by default; empty if it has none.
  std::string getProperty(const std::string& key) const;

  virtual void set(const Setting& setting);
  /// Takes every setting of the section but `type`, and its name and place for messages.
  void configure(const Section& section);
  /// The type and the settings given so far.
  Section describe() const;
  /// Throws if a required property has no value.
  void checkRequired() const;

  const std::vector<PropertyBase*>& properties() const { return properties_; }
  /// An error with the section's place: "m.ini:12: [fc] <problem>".
  InputError error(const std::string& problem) const;
  /// "[fc]".
  virtual std::string label() const;

 private:
  friend class PropertyBase;
  template <class>
  friend class Registry;

  PropertyBase& property(const Setting& setting) const;

  std::string type_;
  std::string section_;
  Origin origin_;
  std::vector<PropertyBase*> properties_;
};

/// The types of one family (layers, optimizers, ...) by the name that a `type` key gives.
template <class Base>
class Registry {
 public:
  struct Entry {
    std::string help;
    std::function<std::unique_ptr<Base>()> create;
  };

  /// `family` is for messages: "layer". `absent` says why certain types that people will ask for are not
  /// there.
  explicit Registry(std::string family, std::map<std::string, std::string> absent = {})
      : family_(std::move(family)), absent_(std::move(absent)) {}

  /// Returns true, so that a file can register its type by initialising a constant.
  template <class T, class... Args>
  bool add(const std::string& type, std::string help, Args... args) {
    const auto create = [args...] { return std::make_unique<T>(args...); };
    const std::scoped_lock lock(mutex_);
    if (!entries_.emplace(toLower(type), Entry{std::move(help), create}).second) {
      throw InputError("the {} type '{}' is already registered", family_, type);
    }
    return true;
  }

  /// Looks among the plugins too, if it must.
  bool has(const std::string& type) const {
    const auto known = [&] {
      const std::scoped_lock lock(mutex_);
      return entries_.contains(toLower(type));
    };
    if (!known()) Engine::Global().discoverPlugins();
    return known();
  }

  std::unique_ptr<Base> create(const std::string& type, const Origin& origin = {}) const {
    if (!has(type)) {
      std::vector<std::string> names;
      for (const auto& entry : entries()) names.push_back(entry.first);
      const auto reason = absent_.find(toLower(type));
      throw InputError("{}there is no {} type '{}'; {}", origin.prefix(), family_, type,
                       reason != absent_.end() ? reason->second : suggest(toLower(type), names));
    }
    std::unique_lock lock(mutex_);
    const Entry& entry = entries_.at(toLower(type));
    lock.unlock();
    std::unique_ptr<Base> made = entry.create();
    made->type_ = toLower(type);
    return made;
  }

  /// Creates and configures what a section describes. Without `fallbackType` it must name its type.
  std::unique_ptr<Base> create(const Section& section, const std::string& fallbackType = "") const {
    const Setting* type = section.find("type");
    if (type == nullptr && fallbackType.empty()) {
      throw InputError("{}[{}] needs a 'type' key naming the {} type", section.origin.prefix(), section.name,
                       family_);
    }
    std::unique_ptr<Base> made = type != nullptr ? create(type->value, type->origin) : create(fallbackType);
    made->configure(section);
    return made;
  }

  std::map<std::string, Entry> entries() const {
    const std::scoped_lock lock(mutex_);
    return entries_;
  }

 private:
  std::string family_;
  std::map<std::string, std::string> absent_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace trestle
