#pragma once

#include <filesystem>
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
    /// Opens the first device. Throws, with the reason, if it cannot be used.
    std::function<std::unique_ptr<Context>()> create;
    /// `auto` takes the available engine with the highest rank: cpu is 10. It never takes one of rank 0.
    int rank = 0;
    /// Whether the rank holds only if the device turns out to be a GPU. `gpu` means the best of these.
    bool gpu = false;
    /// Opens "name:1", "name:2" and so on, if the engine can have several devices.
    std::function<std::unique_ptr<Context>(int number)> createOther;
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
  /// Loads a plugin, once. Throws InputError with the reason if it cannot, and then lists it as unavailable.
  void registerContext(const std::filesystem::path& library);
  /// Loads those in TRESTLE_PLUGIN_PATH and the installed plugin folder, once, with a warning for each that
  /// fails. It happens by itself when a name is not known, so a run that needs no plugin loads none.
  void discoverPlugins();

  /// Also takes `name:N`, `auto` and `gpu`. Throws InputError, listing the engines present, if it cannot be
  /// had.
  Context& getRegisteredContext(const std::string& name);
  /// Tries every device of every engine. The highest rank comes first, and plugins that failed to load last.
  std::vector<Status> list();

 private:
  struct Device {
    Context* context = nullptr;
    std::string failure;
  };
  struct Entry {
    Provider provider;
    std::map<int, Device> devices;
    /// The provider's number for the device that is 0 here.
    int firstDevice = 0;
  };

  const Device& open(const std::string& name, int number = 0);
  Context* choose(bool onlyGpu, std::string& problem);
  std::vector<std::string> namesByRank() const;

  std::recursive_mutex mutex_;
  std::map<std::string, Entry> entries_;
  /// Each library that has been tried, and why it failed, if it did.
  std::map<std::filesystem::path, std::string> plugins_;
  bool discovered_ = false;
};

}  // namespace trestle
