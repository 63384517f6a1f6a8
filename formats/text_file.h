// Documents in a UTF-8 file of any size: plain text, or JSON Lines.
#pragma once

#include <optional>
#include <vector>

#include "formats/file.h"

namespace trestle {

struct Message {
  std::string role;
  std::string content;
};

/// Text, or else a conversation.
struct Document {
  std::string text;
  std::vector<Message> messages;
  /// Whether it is more of the one before: a whole file comes in parts, cut between words.
  bool continues = false;
};

/// A byte order mark is dropped, and CRLF in plain text becomes LF.
class TextFile {
 public:
  /// What a document is. Blank lines part paragraphs, and are no documents themselves.
  enum class Unit : uint8_t { file, paragraph, line, json };

  /// Without a unit, the file's ending chooses between json and file. `field` is the JSON key of the text.
  TextFile(const std::filesystem::path& path, std::optional<Unit> unit, std::string field);

  Unit unit() const { return unit_; }
  /// The file in stretches of about a mebibyte, which any number of threads may read.
  std::vector<std::string_view> blocks() const;
  /// An InputError, from here or from `visit`, gets the file and the line.
  void read(std::string_view block, const std::function<void(const Document&)>& visit) const;

 private:
  size_t endOfDocument(size_t from) const;
  Document parse(std::string_view source) const;

  std::string name_;
  MappedFile file_;
  std::string_view text_;
  Unit unit_;
  std::string field_;
};

}  // namespace trestle
