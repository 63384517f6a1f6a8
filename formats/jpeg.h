// JPEG images, through libjpeg.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace trestle {

/// Every member throws InputError for a file that is damaged or cut short.
class JpegReader {
 public:
  /// Reads the header. The file must outlive the reader.
  explicit JpegReader(std::string_view file);
  ~JpegReader();

  /// Leaves out all but one in so many rows and columns: 1, 2, 4 or 8. That saves most of the decoding.
  void shrink(int factor);
  /// Rounded up, if shrunk.
  int height() const;
  int width() const;
  bool isGrey() const;

  /// Rows of pixels, each of 1 (grey), 3 (RGB) or 4 (RGB and 255) bytes.
  void read(int channels, uint8_t* pixels);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace trestle
