#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace trestle {

class Context;

/// The registry of contexts. Each is created on first use and lives until the process ends.
class Engine {
 public:
  struct Provider {
    /// Throws, with the reason, if the device cannot be used.
    std::function<std::unique_ptr<Context>()> create;
    /// `auto` takes the available engine with the highest rank: cpu is 10. It never takes one of rank 0.
    int rank = 0;
    /// Whether `gpu` may mean this engine.
    bool gpu = false;
  };
  struct Status {
    std::string name;
    bool available = false;
    /// The device, or why it is not available.
    std::string detail;
  };

  static Engine& Global();

  /// Returns true, so that a file can register its context by initialising a constant.
  bool registerContext(const std::string& name, Provider provider);
  /// Also takes `auto` and `gpu`. Throws InputError, listing the engines present, if it cannot be had.
  Context& getRegisteredContext(const std::string& name);
  /// Tries every engine. The highest rank comes first.
  std::vector<Status> list();

 private:
  struct Entry {
    Provider provider;
    Context* context = nullptr;
    std::string failure;
  };

  Context* open(const std::string& name);
  std::vector<std::string> namesByRank() const;

  std::recursive_mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace trestle
