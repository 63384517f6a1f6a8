// The user's rules for what the tensors of a file are called.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace trestle {

class Renames {
 public:
  /// Each is "FROM=TO", or the path of a file with such lines.
  explicit Renames(const std::vector<std::string>& rules);

  /// By the first rule whose FROM is the name, or its start up to a dot; nothing if there is none. The
  /// result is empty if the rule drops the tensor.
  std::optional<std::string> apply(const std::string& name);
  /// Throws InputError if a rule has never applied, which is most likely a misspelling.
  void checkAllUsed(const std::vector<std::string>& names) const;

 private:
  struct Rule {
    std::string text;
    /// The pieces around the stars.
    std::vector<std::string> from;
    std::vector<std::string> to;
    bool used = false;
  };

  void add(std::string_view text, const std::string& place);

  std::vector<Rule> rules_;
};

}  // namespace trestle
