// The hand-written PTX of kernels/, as named snippets with holes. docs/ptx.md gives the notation.
#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace trestle::ptx {

/// The files, end to end. The build embeds them.
extern const std::string_view kernelFiles;

/// What fills a hole: code, a register or a number.
struct Text : std::string {
  Text() = default;
  Text(std::string text) : std::string(std::move(text)) {}
  Text(const char* text) : std::string(text) {}
  Text(std::integral auto number) : std::string(std::to_string(number)) {}
};

using Holes = std::map<std::string, Text, std::less<>>;

/// Both sets. Where they differ, the right one counts.
Holes operator+(const Holes& left, Holes right);

/// The snippet's code, without comments. Throws if it, or a hole that it needs, is missing.
std::string expand(std::string_view snippet, const Holes& holes);

}  // namespace trestle::ptx
