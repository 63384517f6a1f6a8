// The regular expressions that cut text into words.
#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace trestle {

/// Written for Oniguruma, as in a tokenizer.json, and run by PCRE2. Each thread needs a copy of its own;
/// copies share the compiled form.
class Pattern {
 public:
  /// Throws InputError if it is not valid, or has something that the two libraries read differently.
  explicit Pattern(const std::string& regex);
  Pattern(const Pattern& other);
  Pattern& operator=(const Pattern&) = delete;
  ~Pattern();

  /// Visits each match and each stretch between matches. `text` must be valid UTF-8.
  template <class Visit>
  void split(std::string_view text, const Visit& visit) {
    for (size_t at = 0; at < text.size();) at = step(text, at, visit);
  }
  /// As far as the end of the next match, which it returns.
  template <class Visit>
  size_t step(std::string_view text, size_t at, const Visit& visit) {
    const auto [start, end] = find(text, at);
    if (start > at) visit(text.substr(at, start - at));
    if (end > start) visit(text.substr(start, end - start));
    return end;
  }
  /// The length of the match at the start of these bytes, if that is the same whatever surrounds them; else
  /// 0. They are valid UTF-8, except that the last character may be cut short.
  size_t settledBy(std::string_view opening);

 private:
  /// The next match that ends after `from`; else an empty one at the end.
  std::pair<size_t, size_t> find(std::string_view text, size_t from);

  std::shared_ptr<pcre2_real_code_8> code_;
  bool isMachineCode_ = false;
  bool looksBack_ = false;
  pcre2_real_match_data_8* match_;
};

}  // namespace trestle
