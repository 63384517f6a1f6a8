// Showing a model's text on a terminal as it comes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace trestle::cli {

/// Drops escape sequences and control characters other than tab and newline, so that a model cannot drive the
/// terminal. Markdown's emphasis and code may become styles; text is then held back until its mark is closed
/// or its line ends.
class TerminalText {
 public:
  explicit TerminalText(bool readsMarkdown) : readsMarkdown_(readsMarkdown) {}

  /// Takes whole UTF-8 characters. Each returns what to print, which leaves no style on.
  std::string push(std::string_view text);
  std::string finish() { return render(true); }

 private:
  enum class Escape : uint8_t { none, begun, parameters, string };

  bool isShown(char32_t character);
  std::string render(bool lineEnds);

  bool readsMarkdown_;
  Escape escape_ = Escape::none;
  std::string line_;
  /// How much of the line was printed.
  size_t shown_ = 0;
  /// The backticks that opened the block of code; 0 outside one.
  size_t fence_ = 0;
};

}  // namespace trestle::cli
