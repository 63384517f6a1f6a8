// 3x3 convolutions by Winograd's algorithm, with a quarter of the multiplications; 1x3 ones with half.
//
// Transformed, the image is 36 planes of [tiles, channels] and the filter 36 of [channels, filters]; their
// products are the planes of the result. Both grow in the transform, so only the smaller of the two is
// transformed whole. The other goes piece by piece through the second-level cache. A filter of one row makes
// 6 planes.
#include "contexts/cpu/product/convolution.h"
#include "contexts/cpu/product/transforms.h"
#include "graph/ops/conv.h"

namespace trestle::cpu {
namespace {

/// Channels come in multiples of the longest vector.
constexpr int64_t channelGrain = 16;

/// Keeps a piece of the filter's planes, and the sums that it goes into, near the core.
constexpr int64_t mostStripWidth = 128;
/// For workers that share the panels, if the widest would not divide evenly between them.
constexpr int64_t narrowPanel = 32;
/// Planes of this many floats in all are far from the core by the time that the next panel reads them.
constexpr int64_t farFloats = int64_t{1} << 20;

/// Each block meets all the filter's planes, so blocks are longer if those are large or are written too.
int64_t mostBlockTiles(const Call& call, int64_t tapSize, int64_t tileRows) {
  constexpr int64_t smallTap = 4096;
  return (call.op == &conv2dGradFilterOp || tapSize > smallTap ? rowGrain : rowGrain / 2) * tileSide /
         tileRows;
}

/// From one plane to the next: an odd number of cache lines, so that the planes share no cache set.
int64_t planePitch(int64_t floats) { return (divideUp(floats, channelGrain) | 1) * channelGrain; }

std::vector<int64_t> multiplesOf(int64_t step, int64_t count) {
  std::vector<int64_t> multiples(count);
  Walk{{count}, {step}}.list({0, count}, multiples.data());
  return multiples;
}

/// Each tile's square of `size` pixels in an image, which starts `margin` pixels before the tile.
std::vector<Square> squaresOf(const Dims& image, const Dims& tiled, int tileRows, const Dims& size,
                              const Dims& margin) {
  std::vector<Square> squares;
  const Dims grid{tiled[0], divideUp(tiled[2], tileRows), divideUp(tiled[3], tileSide)};
  Dims index{0, 0, 0};
  for (bool more = true; more; more = advance(index, grid)) {
    const int64_t top = (index[1] * tileRows) - margin[0];
    const int64_t left = (index[2] * tileSide) - margin[1];
    uint64_t present = 0;
    for (int64_t row = std::max<int64_t>(-top, 0); row < std::min<int64_t>(size[0], image[2] - top); ++row) {
      for (int64_t column = std::max<int64_t>(-left, 0); column < std::min<int64_t>(size[1], image[3] - left);
           ++column)
        present |= uint64_t{1} << ((row * patchSide) + column);
    }
    squares.push_back({((((index[0] * image[2]) + top) * image[3]) + left) * image[1], image[3] * image[1],
                       image[1], present});
  }
  return squares;
}

/// What the three ops share. The source is the image that is read in patches, and the target is tiled.
/// Source channels are cut into strips, target channels into panels, and tiles into blocks.
class WinogradKernel : public Kernel {
 protected:
  WinogradKernel(const Call& call, const Dims& source, const Dims& target, const Dims& margin, int threads)
      : tapCount(Window::from(call.attrs).size.count()),
        transform(transforms(tapCount / 3)),
        planeCount(int64_t{transform.patchRows} * patchSide),
        patches(squaresOf(source, target, transform.tileRows, {transform.patchRows, patchSide}, margin)),
        tiles(squaresOf(target, target, transform.tileRows, {transform.tileRows, tileSide}, {0, 0})),
        allTiles{0, std::ssize(tiles)},
        sourceChannels{0, source[1]},
        targetChannels{0, target[1]},
        sharesImage(allTiles.size() <=
                    target[1] * (call.op == &conv2dGradFilterOp ? std::max(threads / 2, 1) : 1)),
        stripWidth(evenLength(source[1], mostStripWidth, channelGrain)),
        streamsFilter(sharesImage && call.op != &conv2dGradFilterOp && call.inputs[1].steady),
        streamsImage(sharesImage && !streamsFilter && planeCount * allTiles.size() * source[1] >= farFloats),
        panelWidth(sharesImage && target[1] % (threads * kernel.panelWidth) != 0
                       ? std::min(kernel.panelWidth, narrowPanel)
                       : kernel.panelWidth),
        strips(divideUp(source[1], stripWidth)),
        panels(divideUp(target[1], panelWidth)),
        workers(std::min<int64_t>(workersFor(threads, static_cast<double>(allTiles.size() * source[1] *
                                                                          target[1] * transform.patchRows) /
                                                          patchSide),
                                  sharesImage ? panels : allTiles.size())),
        blockTiles(sharesImage
                       ? allTiles.size()
                       : evenLength(divideUp(allTiles.size(), workers),
                                    mostBlockTiles(call, source[1] * target[1], transform.tileRows), 2)),
        imagePitch(planePitch(blockTiles * stripWidth)),
        targetPitch(planePitch(blockTiles * panelWidth)),
        filterPitch(planePitch(stripWidth * panelWidth)),
        stripRows(multiplesOf(stripWidth, blockTiles)),
        stripColumns(multiplesOf(1, stripWidth)),
        panelRows(multiplesOf(panelWidth, std::max(blockTiles, stripWidth))),
        readsTarget_(call.op == &conv2dGradFilterOp),
        imagePlanes_(workspaceBytes, strips * planeCount * imagePitch, sharesImage ? 1 : workers),
        targetPlanes(workspaceBytes, planeCount * targetPitch, workers) {
    name = std::string(call.op->name) + "_winograd";
  }

  Range strip(int64_t number) const { return sourceChannels.piece(number * stripWidth, stripWidth); }
  Range panel(int64_t number) const { return targetChannels.piece(number * panelWidth, panelWidth); }

  float* imagePlanes(const Launch& launch, int worker, int64_t strip) const {
    return imagePlanes_.in(launch.workspace, sharesImage ? 0 : worker) + (strip * planeCount * imagePitch);
  }

  /// Calls action(worker, block, panel, lookahead) for each pair, with the block's patches transformed.
  template <class Action>
  void forEachPiece(const Launch& launch, const Action& action) const {
    if (sharesImage)
      parallel(workers,
               [&](int worker) { transformPatches(launch, worker, allTiles.share(worker, workers), 0); });
    parallel(workers, [&](int worker) {
      const Range ownTiles = sharesImage ? allTiles : allTiles.share(worker, workers);
      const Range ownPanels = sharesImage ? Range{0, panels}.share(worker, workers) : Range{0, panels};
      for (int64_t first = ownTiles.first; first < ownTiles.last; first += blockTiles) {
        const Range block = ownTiles.piece(first, blockTiles);
        if (!sharesImage) transformPatches(launch, worker, block, first);
        Lookahead ahead;
        if (!sharesImage) {
          const Range next = ownTiles.piece(block.last, blockTiles);
          if (readsTarget_)
            expect(ahead, launch.inputs[1], tiles, next, transform.tileRows);
          else
            expect(ahead, launch.outputs[0], tiles, block, transform.tileRows, true);
          expect(ahead, launch.inputs[0], patches, next, transform.patchRows);
        }
        for (int64_t number = ownPanels.first; number < ownPanels.last; ++number)
          action(worker, block, number, ahead);
      }
    });
  }

  /// Adds the part of an image that holds these tiles' squares.
  static void expect(Lookahead& ahead, const void* image, const std::vector<Square>& squares, Range some,
                     int rows, bool isWritten = false) {
    if (some.size() <= 0) return;
    const Square& first = squares[some.first];
    ahead.add({static_cast<const float*>(image) + first.corner,
               squares[some.last - 1].corner - first.corner + ((rows - 1) * first.rowPitch) +
                   (patchSide * first.pitch),
               1, 0, isWritten});
  }

  /// The same product in every plane. The pitches are those of a, b and c.
  void multiplyPlanes(Block block, int64_t aPitch, int64_t bPitch, int64_t cPitch) const {
    for (int64_t plane = 0; plane < planeCount;
         ++plane, block.a += aPitch, block.b += bPitch, block.c += cPitch) {
      if (streamsFilter) block.ahead->urgent = {block.b + bPitch, bPitch, 1};
      if (streamsImage) block.ahead->urgent = {block.a + aPitch, aPitch, 1};
      kernel.multiply(block);
    }
  }

  const Microkernel& kernel = microkernel();
  const int64_t tapCount;
  const Transforms& transform;
  /// The transformed elements of all tiles form this many planes, each the matrix of a product of its own.
  const int64_t planeCount;
  const std::vector<Square> patches;
  const std::vector<Square> tiles;
  const Range allTiles;
  const Range sourceChannels;
  const Range targetChannels;
  /// With few tiles, all are one block and the workers share the panels. Otherwise they share the tiles.
  /// The limit is higher for the filter's gradient, since each worker would need a whole set of its planes.
  const bool sharesImage;
  const int64_t stripWidth;
  /// Whether the filter's planes are kept, and read once in each run. They then come from memory and not from
  /// the cache, so each is fetched during the one before.
  const bool streamsFilter;
  /// Whether the image's planes are fetched in that way.
  const bool streamsImage;
  const int64_t panelWidth;
  const int64_t strips;
  const int64_t panels;
  const int workers;
  const int64_t blockTiles;
  /// Of the planes [block, strip], [block, panel] and [strip, panel].
  const int64_t imagePitch;
  const int64_t targetPitch;
  const int64_t filterPitch;
  const std::vector<int64_t> stripRows;
  const std::vector<int64_t> stripColumns;
  const std::vector<int64_t> panelRows;

 private:
  void transformPatches(const Launch& launch, int worker, Range some, int64_t blockStart) const {
    for (int64_t tile = some.first; tile < some.last; ++tile) {
      for (int64_t number = 0; number < strips; ++number) {
        transform.image(imagePlanes(launch, worker, number) + ((tile - blockStart) * stripWidth), imagePitch,
                        static_cast<const float*>(launch.inputs[0]) + strip(number).first, patches[tile],
                        strip(number).size());
      }
    }
  }

  const bool readsTarget_;
  const Scratch<float> imagePlanes_;

 protected:
  const Scratch<float> targetPlanes;
};

/// y from x; or dx from dy, which is the same with the filter transposed and turned half a circle.
class CorrelationKernel final : public WinogradKernel {
 public:
  CorrelationKernel(const Call& call, const Convolution& conv, const Dims& margin, int threads)
      : WinogradKernel(call, call.inputs[0].shape, call.outputs[0].shape, margin, threads),
        epilogue_(conv.epilogue),
        isBackward_(call.op == &conv2dGradInputOp),
        isSteady_(call.inputs[1].steady),
        rowStride_(isBackward_ ? 1 : conv.filters),
        columnStride_(isBackward_ ? conv.filters : 1),
        taps_(workspaceBytes, tapCount * filterPitch, workers),
        filterPlanes_(workspaceBytes, planeCount * filterPitch, isSteady_ ? 0 : piecesAtOnce()) {}

  void prepare(const Launch& launch) override {
    if (!isSteady_) return;
    kept_.allocate(panels * strips * planeCount * filterPitch);
    transformWholeFilter(launch);
  }

  void run(const Launch& launch) override {
    if (!isSteady_ && !sharesImage) transformWholeFilter(launch);
    const Finish finish = finishOf(epilogue_, launch);
    forEachPiece(launch, [&](int worker, Range block, int64_t number, Lookahead& ahead) {
      const Range columns = panel(number);
      float* const sums = targetPlanes.in(launch.workspace, worker);
      for (int64_t s = 0; s < strips; ++s) {
        const bool fresh = sharesImage && !isSteady_;
        float* const filter = filterPlanes(launch, fresh ? worker : (number * strips) + s);
        if (fresh) {
          transformFilter(filter, launch, worker, strip(s), columns);
          const int64_t next = std::min((number * strips) + s + 1, (panels * strips) - 1);
          const Range rows = strip(next % strips);
          const Range nextColumns = panel(next / strips);
          ahead = {};
          for (int64_t tap = 0; tap < tapCount; ++tap)
            ahead.add(Lookahead::Region::matrix(tapOf(launch, tap, rows, nextColumns), rowStride_,
                                                columnStride_, rows.size(), nextColumns.size()));
        }
        multiplyPlanes({imagePlanes(launch, worker, s),
                        stripRows.data(),
                        stripColumns.data(),
                        filter,
                        sums,
                        panelRows.data(),
                        block.size(),
                        strip(s).size(),
                        columns.size(),
                        s > 0,
                        {},
                        &ahead},
                       imagePitch, filterPitch, targetPitch);
      }
      for (int64_t i = 0; i < block.size(); ++i) {
        transform.result(static_cast<float*>(launch.outputs[0]) + columns.first, tiles[block.first + i],
                         sums + panelRows[i], targetPitch, columns.size(),
                         finish.at(columns.first, columns.first));
      }
    });
  }

 private:
  int64_t piecesAtOnce() const { return sharesImage ? workers : panels * strips; }

  float* filterPlanes(const Launch& launch, int64_t piece) {
    return isSteady_ ? kept_.data() + (piece * planeCount * filterPitch)
                     : filterPlanes_.in(launch.workspace, piece);
  }

  const float* tapOf(const Launch& launch, int64_t tap, Range rows, Range columns) const {
    return static_cast<const float*>(launch.inputs[1]) +
           (tap * sourceChannels.size() * targetChannels.size()) + (rows.first * rowStride_) +
           (columns.first * columnStride_);
  }

  void transformWholeFilter(const Launch& launch) {
    parallel(workers, [&](int worker) {
      const Range pieces = Range{0, panels * strips}.share(worker, workers);
      for (int64_t piece = pieces.first; piece < pieces.last; ++piece)
        transformFilter(filterPlanes(launch, piece), launch, worker, strip(piece % strips),
                        panel(piece / strips));
    });
  }

  void transformFilter(float* planes, const Launch& launch, int worker, Range rows, Range columns) const {
    float* const taps = taps_.in(launch.workspace, worker);
    for (int64_t tap = 0; tap < tapCount; ++tap) {
      kernel.pack(taps + ((isBackward_ ? tapCount - 1 - tap : tap) * filterPitch),
                  tapOf(launch, tap, rows, columns), rowStride_, columnStride_, rows.size(), columns.size());
    }
    transform.filter(planes, filterPitch, taps, {0, 3 * filterPitch, filterPitch},
                     rows.size() * columns.size());
  }

  Epilogue epilogue_;
  bool isBackward_;
  bool isSteady_;
  /// In one tap of the filter: from one source channel to the next, and from one target channel.
  int64_t rowStride_;
  int64_t columnStride_;
  Scratch<float> taps_;
  Scratch<float> filterPlanes_;
  Packed kept_;
};

/// The filter's planes are sums over the tiles. Workers that share the tiles each keep sums of their own.
class GradFilterKernel final : public WinogradKernel {
 public:
  GradFilterKernel(const Call& call, const Convolution& conv, int threads)
      : WinogradKernel(call, conv.image, conv.result, conv.window.padBefore, threads),
        workerFloats_((sharesImage ? 1 : panels * strips) * planeCount * filterPitch),
        sums_(workspaceBytes, workers * workerFloats_) {}

  void run(const Launch& launch) override {
    forEachPiece(launch, [&](int worker, Range block, int64_t number, Lookahead& ahead) {
      const Range columns = panel(number);
      float* const dy = targetPlanes.in(launch.workspace, worker);
      for (int64_t i = 0; i < block.size(); ++i) {
        transform.resultGradient(dy + (i * columns.size()), targetPitch,
                                 static_cast<const float*>(launch.inputs[1]) + columns.first,
                                 tiles[block.first + i], columns.size());
      }
      const bool continues = !sharesImage && block.first > allTiles.share(worker, workers).first;
      for (int64_t s = 0; s < strips; ++s) {
        if (sharesImage) ahead = {};
        for (int64_t tap = 0; sharesImage && tap < tapCount; ++tap) {
          ahead.add({static_cast<float*>(launch.outputs[0]) + tapOffset(tap, strip(s).first, columns.first),
                     columns.size(), strip(s).size(), targetChannels.size()});
        }
        float* const sums = sumsOf(launch, worker, sharesImage ? 0 : (number * strips) + s);
        multiplyPlanes({imagePlanes(launch, worker, s),
                        stripColumns.data(),
                        stripRows.data(),
                        dy,
                        sums,
                        panelRows.data(),
                        strip(s).size(),
                        block.size(),
                        columns.size(),
                        continues,
                        {},
                        &ahead},
                       imagePitch, targetPitch, filterPitch);
        for (int64_t i = 0; sharesImage && i < strip(s).size(); ++i)
          storeRow(launch, sums + panelRows[i], strip(s).first + i, columns);
      }
    });
    if (!sharesImage)
      parallel(workers, [&](int worker) { joinSums(launch, sourceChannels.share(worker, workers)); });
  }

 private:
  float* sumsOf(const Launch& launch, int worker, int64_t piece) const {
    return sums_.in(launch.workspace) + (worker * workerFloats_) + (piece * planeCount * filterPitch);
  }

  void joinSums(const Launch& launch, Range channels) const {
    for (int64_t number = 0; number < panels; ++number) {
      for (int64_t channel = channels.first; channel < channels.last; ++channel) {
        float* const row =
            sumsOf(launch, 0, (number * strips) + (channel / stripWidth)) + panelRows[channel % stripWidth];
        for (int64_t at = 0; workers > 1 && at < planeCount * filterPitch; at += filterPitch)
          kernel.sum(row + at, row + at, workers, workerFloats_, panel(number).size(), {});
        storeRow(launch, row, channel, panel(number));
      }
    }
  }

  int64_t tapOffset(int64_t tap, int64_t channel, int64_t filter) const {
    return (((tap * sourceChannels.size()) + channel) * targetChannels.size()) + filter;
  }

  void storeRow(const Launch& launch, const float* planes, int64_t channel, Range columns) const {
    transform.filterGradient(static_cast<float*>(launch.outputs[0]),
                             {tapOffset(0, channel, columns.first), tapOffset(3, 0, 0), tapOffset(1, 0, 0)},
                             planes, filterPitch, columns.size(), {});
  }

  int64_t workerFloats_;
  Scratch<float> sums_;
};

}  // namespace

std::unique_ptr<Kernel> winogradKernel(const Call& call, int threads) {
  const Convolution conv(call);
  const Window& window = conv.window;
  if (conv.groups > 1 || (window.size != Dims{3, 3} && window.size != Dims{1, 3}) ||
      window.stride != Dims{1, 1} || window.dilation != Dims{1, 1} || conv.channels % channelGrain != 0 ||
      conv.filters % channelGrain != 0) {
    return nullptr;
  }
  // The tiles must be mostly full, and enough of them must share the work of transforming the filter.
  const Dims& target = call.op == &conv2dGradInputOp ? conv.image : conv.result;
  const int tileRows = transforms(window.size[0]).tileRows;
  const int64_t tiles = conv.batch * divideUp(target[2], tileRows) * divideUp(target[3], tileSide);
  constexpr int64_t filterCostInTiles = 8;
  const int64_t tileCostInPixels = tileRows == 1 ? 3 : 6;
  if ((tiles + filterCostInTiles) * tileCostInPixels > conv.result.with(1, 1).count()) return nullptr;

  if (call.op == &conv2dGradFilterOp) return std::make_unique<GradFilterKernel>(call, conv, threads);
  const Dims& padding = window.padBefore;
  return std::make_unique<CorrelationKernel>(
      call, conv, call.op == &conv2dOp ? padding : Dims{window.size[0] - 1 - padding[0], 2 - padding[1]},
      threads);
}

}  // namespace trestle::cpu
