#include "formats/jpeg.h"

#include <csetjmp>
#include <cstdio>
#include <vector>

#include "graph/error.h"

// These need <cstdio>, and the second needs the first.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace trestle {
namespace {

/// Each takes a pass over the image, and may be a few bytes long. Encoders write about ten.
constexpr int mostScans = 100;

[[noreturn]] void fail(j_common_ptr common) {
  std::longjmp(*static_cast<std::jmp_buf*>(common->client_data), 1);  // NOLINT(*-err52-cpp, *-setjmp-longjmp)
}

/// After these warnings libjpeg would make pixels up. The others are of harmless flaws, which many files
/// have.
void onMessage(j_common_ptr common, int level) {
  const int code = common->err->msg_code;
  if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
                    code == JWRN_MUST_RESYNC))
    fail(common);
}

void onProgress(j_common_ptr common) {
  if (reinterpret_cast<j_decompress_ptr>(common)->input_scan_number > mostScans) fail(common);
}

/// The inks are stored inverted, as Adobe's programs do.
void fromInks(const uint8_t* inks, int64_t count, int channels, uint8_t* pixels) {
  for (; count > 0; --count, inks += 4) {
    const auto light = [&](int ink) { return ((inks[ink] * inks[3]) + 127) / 255; };
    if (channels == 1) *pixels++ = ((77 * light(0)) + (150 * light(1)) + (29 * light(2)) + 128) / 256;
    for (int c = 0; channels > 1 && c < channels; ++c) *pixels++ = c < 3 ? light(c) : 255;
  }
}

}  // namespace

struct JpegReader::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { jpeg_destroy_decompress(&info); }

  /// libjpeg reports an error by a jump, which runs no destructors: `calls` must need none.
  void run(const auto& calls) {
    if (setjmp(jump) == 0) {  // NOLINT(*-err52-cpp, *-setjmp-longjmp)
      calls();
      return;
    }
    if (info.input_scan_number > mostScans) throw InputError("it has over {} scans, the limit", mostScans);
    if (errors.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
    if (errors.msg_code == JWRN_JPEG_EOF) throw InputError("the file is cut short");
    char reason[JMSG_LENGTH_MAX];
    errors.format_message(reinterpret_cast<j_common_ptr>(&info), reason);
    throw InputError("the image cannot be decoded: {}", reason);
  }

  jpeg_decompress_struct info{};
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = onProgress};
  std::jmp_buf jump{};
};

JpegReader::JpegReader(std::string_view file) : state_(std::make_unique<State>()) {
  jpeg_decompress_struct& info = state_->info;
  info.err = jpeg_std_error(&state_->errors);
  info.err->error_exit = fail;
  info.err->emit_message = onMessage;
  info.client_data = &state_->jump;
  state_->run([&] {
    jpeg_create_decompress(&info);
    info.progress = &state_->progress;
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_read_header(&info, TRUE);
  });
  // Its decoder cannot tell that data is missing, and few programs read it at all.
  if (info.arith_code != FALSE)
    throw InputError("it has arithmetic coding; save it again as an ordinary JPEG");
  shrink(1);
}

JpegReader::~JpegReader() = default;

void JpegReader::shrink(int factor) {
  state_->info.scale_num = 1;
  state_->info.scale_denom = factor;
  state_->run([&] { jpeg_calc_output_dimensions(&state_->info); });
}

int JpegReader::height() const { return static_cast<int>(state_->info.output_height); }
int JpegReader::width() const { return static_cast<int>(state_->info.output_width); }
bool JpegReader::isGrey() const { return state_->info.num_components == 1; }

void JpegReader::read(int channels, uint8_t* pixels) {
  jpeg_decompress_struct& info = state_->info;
  const bool hasInks = info.out_color_space == JCS_CMYK;
  const J_COLOR_SPACE coloured = channels == 3 ? JCS_RGB : JCS_EXT_RGBA;
  if (!hasInks) info.out_color_space = channels == 1 ? JCS_GRAYSCALE : coloured;
  std::vector<uint8_t> inks(hasInks ? size_t{4} * width() : 0);
  state_->run([&] {
    jpeg_start_decompress(&info);
    for (int y = 0; y < height(); ++y, pixels += int64_t{width()} * channels) {
      uint8_t* row = hasInks ? inks.data() : pixels;
      jpeg_read_scanlines(&info, &row, 1);
      if (hasInks) fromInks(row, width(), channels, pixels);
    }
  });
}

}  // namespace trestle
