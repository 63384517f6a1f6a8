// The man page and shell completion, both from the command's own definitions.
#pragma once

#include <string>
#include <vector>

namespace trestle::cli {

/// A command as the parser knows it.
struct Syntax {
  struct Argument {
    /// "--save", or "MODEL" for one that goes by its place.
    std::string name;
    /// "FILE"; empty for a flag.
    std::string value;
    std::string help;
    bool isRequired = false;

    bool isOption() const { return name.starts_with('-'); }
    bool operator==(const Argument&) const = default;
  };

  std::string name;
  std::string help;
  std::vector<Argument> arguments;
  std::vector<Syntax> commands;
};

/// In roff.
std::string manPage(const Syntax& program);
/// For bash, zsh or fish. It asks `trestle __complete` at each Tab.
std::string completionScript(const std::string& shell);
/// What the last of `words` may become: a line for each, with a tab before its help. None means a file.
std::string completions(const Syntax& program, const std::vector<std::string>& words);

}  // namespace trestle::cli
