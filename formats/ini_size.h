#pragma once

#include <cstdint>

#include "formats/description.h"
#include "graph/error.h"

namespace trestle {

/// What a model's sections come to. Backbones and repeats multiply it, so it is counted before any copying.
struct IniSize {
  static constexpr int64_t mostSections = 100'000;
  static constexpr int64_t mostSettings = 1'000'000;
  static constexpr int64_t mostBytes = int64_t{64} << 20;

  static IniSize of(const Section& section) {
    IniSize size{1, std::ssize(section.settings), std::ssize(section.name)};
    for (const Setting& setting : section.settings)
      size.bytes += std::ssize(setting.key) + std::ssize(setting.value);
    return size;
  }

  /// Throws InputError, naming `origin`, if that takes it past a limit.
  void add(const IniSize& more, const Origin& origin, int64_t copies = 1) {
    const auto check = [&](int64_t count, int64_t most, const char* unit) {
      if (count > most) throw InputError("{}the model has more than {} {}", origin.prefix(), most, unit);
    };
    check(sections += copies * more.sections, mostSections, "layers");
    check(settings += copies * more.settings, mostSettings, "keys");
    check(bytes += copies * more.bytes, mostBytes, "bytes of keys and values");
  }

  int64_t sections = 0;
  int64_t settings = 0;
  int64_t bytes = 0;
};

}  // namespace trestle
