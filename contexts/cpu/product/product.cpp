#include "contexts/cpu/product/product.h"

namespace trestle::cpu {
namespace {

// The second-level cache holds a packed block of b, and the rows of a and c that meet it.
constexpr int64_t mostDepth = 160;
constexpr int64_t columnStep = 256;
constexpr int64_t rowStep = 4 * rowGrain;
/// This many rows are finished before the next are begun, so that their sums stay in a cache.
constexpr int64_t bandRows = 16 * rowStep;
/// A transposed a is packed in strips of this many rows.
constexpr int64_t stripRows = 2 * rowGrain;

/// Whether a is stored transposed, and read often enough to be worth a compact copy.
bool worthPacking(const Product::Layout& layout, int64_t panelWidth) {
  return layout.aRows.strides[-1] == 1 && layout.aDepth.strides[-1] >= stripRows &&
         layout.aRows.shape[-1] >= stripRows && layout.columns > panelWidth;
}

}  // namespace

void Walk::list(Range range, int64_t* offsets) const {
  const int64_t length = shape[-1];
  const int64_t stride = strides[-1];
  const Dims outer = shape.slice(0, shape.size() - 1);
  Dims index = outer;
  int64_t line = range.first / length;
  for (int axis = outer.size() - 1; axis >= 0; line /= outer[axis--]) index[axis] = line % outer[axis];
  for (int64_t first = range.first % length, left = range.size(); left > 0;
       first = 0, advance(index, outer)) {
    const int64_t count = std::min(length - first, left);
    const int64_t start = dot(index, strides) + (first * stride);
    for (int64_t i = 0; i < count; ++i) offsets[i] = start + (i * stride);
    offsets += count;
    left -= count;
  }
}

std::optional<Epilogue> finishingOf(const Call& call, int channelAxis) {
  const std::optional<Epilogue> epilogue = Epilogue::of(call, channelAxis);
  if (!epilogue || epilogue->activation.value_or(Prim::relu) != Prim::relu) return std::nullopt;
  return epilogue->bias && call.inputs[*epilogue->bias].dtype == DType::f64 ? std::nullopt : epilogue;
}

Finish finishOf(const Epilogue& epilogue, const Launch& launch) {
  const auto input = [&](std::optional<int> number) {
    return number ? static_cast<const float*>(launch.inputs[*number]) : nullptr;
  };
  return {input(epilogue.bias), input(epilogue.addend), epilogue.activation.has_value()};
}

Product::Product(const Layout& layout, int threads)
    : layout_(layout),
      rows_(layout.aRows.shape.count()),
      depth_(layout.aDepth.shape.count()),
      depthStep_(evenLength(depth_, mostDepth)),
      packsA_(worthPacking(layout, kernel_.panelWidth)) {
  const int64_t padded = roundUp(layout.columns, kernel_.lanes);
  // Below a few rows, reading b costs more than multiplying by it.
  workers_ = workersFor(threads, static_cast<double>(rows_ + 6) * static_cast<double>(depth_ + 4) *
                                     static_cast<double>(padded) / static_cast<double>(2 * kernel_.lanes));
  divide();
  panels_ = {workspaceBytes, depthStep_ * std::min(padded, columnStep), workers_};
  strips_ = {workspaceBytes, packsA_ ? depthStep_ * rowStep : 0, workers_};
  partials_ = {workspaceBytes, depthParts_ > 1 ? depthParts_ * rows_ * layout.columns : 0};
  aRows_ = {workspaceBytes, rowStep, workers_};
  aDepth_ = {workspaceBytes, depthStep_, workers_};
  cRows_ = {workspaceBytes, rowStep, workers_};
  for (int64_t k = 0; packsA_ && k < depthStep_; ++k) stripDepth_.push_back(k * stripRows);
}

/// Picks the division that leaves the busiest worker the fewest cycles, by a rough count.
void Product::divide() {
  const auto longest = [](int64_t count, int parts, int64_t grain) {
    return static_cast<double>(std::min(count, roundUp(divideUp(count, parts), grain)));
  };
  double best = HUGE_VAL;
  for (int depthParts = 1; depthParts <= std::min<int64_t>(workers_, divideUp(depth_, depthStep_));
       ++depthParts) {
    for (int columnParts = 1; depthParts * columnParts <= workers_; ++columnParts) {
      const int rowParts = workers_ / (depthParts * columnParts);
      const double m = longest(rows_, rowParts, 2);
      const double n = longest(roundUp(layout_.columns, kernel_.lanes), columnParts, kernel_.panelWidth);
      const double k = longest(depth_, depthParts, depthStep_);
      const double summing = depthParts > 1 ? 4000 + (m * n) : 0;
      const double cycles =
          (m * n * k / static_cast<double>(2 * kernel_.lanes)) + (k * n / 3) + (m * k / 4) + summing;
      if (cycles >= best) continue;
      best = cycles;
      rowParts_ = rowParts;
      columnParts_ = columnParts;
      depthParts_ = depthParts;
    }
  }
}

void Product::keep(const float* b) {
  const int64_t padded = roundUp(layout_.columns, kernel_.lanes);
  kept_.allocate(depth_ * padded);
  for (int64_t k = 0; k < depth_; k += depthStep_) {
    kernel_.pack(kept_.data() + (k * padded), b + (k * layout_.bDepthStride), layout_.bDepthStride,
                 layout_.bColumnStride, std::min(depthStep_, depth_ - k), layout_.columns);
  }
}

void Product::run(const float* a, const float* b, float* c, const Finish& finish, void* workspace) const {
  const int64_t columns = layout_.columns;
  float* const partials = partials_.in(workspace);
  parallel(workers_, [&](int worker) {
    const int layer = worker / (rowParts_ * columnParts_);
    if (layer >= depthParts_) return;
    const Share share{
        Range{0, rows_}.share(worker % rowParts_, rowParts_, 2),
        Range{0, columns}.share(worker / rowParts_ % columnParts_, columnParts_, kernel_.panelWidth),
        Range{0, depth_}.share(layer, depthParts_, depthStep_)};
    const bool whole = depthParts_ == 1;
    runShare({a, b, whole ? c : partials + (layer * rows_ * columns), whole ? finish : Finish{}, workspace,
              worker},
             share);
  });
  if (depthParts_ == 1) return;
  const int workers = workersFor(workers_, static_cast<double>(depthParts_ * rows_ * columns) / 2);
  parallel(workers, [&](int worker) {
    const Range rows = Range{0, rows_}.share(worker, workers);
    for (int64_t start = rows.first * columns; start < rows.last * columns; start += columns)
      kernel_.sum(c + start, partials + start, depthParts_, rows_ * columns, columns, finish.at(0, start));
  });
}

void Product::runShare(const Operands& operands, const Share& share) const {
  float* const panels = panels_.in(operands.workspace, operands.worker);
  const int64_t padded = roundUp(layout_.columns, kernel_.lanes);
  const auto source = [&](int64_t k, int64_t j) {
    return operands.b + (k * layout_.bDepthStride) + (j * layout_.bColumnStride);
  };
  for (int64_t i = share.rows.first; i < share.rows.last; i += bandRows) {
    for (int64_t j = share.columns.first; j < share.columns.last; j += columnStep) {
      for (int64_t k = share.depth.first; k < share.depth.last; k += depthStep_) {
        const Share box{share.rows.piece(i, bandRows), share.columns.piece(j, columnStep),
                        share.depth.piece(k, depthStep_)};
        Lookahead ahead;
        if (!kept_) {
          kernel_.pack(panels, source(k, j), layout_.bDepthStride, layout_.bColumnStride, box.depth.size(),
                       box.columns.size());
          const bool wraps = box.depth.last == share.depth.last;
          const Range depth = share.depth.piece(wraps ? share.depth.first : box.depth.last, depthStep_);
          const Range columns = share.columns.piece(wraps ? box.columns.last : j, columnStep);
          ahead.addMatrix(source(depth.first, columns.first), layout_.bDepthStride, layout_.bColumnStride,
                          depth.size(), columns.size());
        }
        runPanels(operands, box, kept_ ? kept_.data() + (k * padded) + (j * box.depth.size()) : panels,
                  k > share.depth.first, box.depth.last == share.depth.last ? operands.finish : Finish{},
                  ahead);
      }
    }
  }
}

void Product::runPanels(const Operands& operands, const Share& box, const float* panels, bool accumulate,
                        const Finish& finish, Lookahead& ahead) const {
  int64_t* const aRows = aRows_.in(operands.workspace, operands.worker);
  int64_t* const aDepth = aDepth_.in(operands.workspace, operands.worker);
  int64_t* const cRows = cRows_.in(operands.workspace, operands.worker);
  const float* const a = packsA_ ? strips_.in(operands.workspace, operands.worker) : operands.a;
  const int64_t depth = box.depth.size();
  layout_.aDepth.list(box.depth, aDepth);
  for (int64_t i = 0; i < std::min(rowStep, box.rows.size()); ++i) cRows[i] = i * layout_.columns;
  for (int64_t i = box.rows.first; i < box.rows.last; i += rowStep) {
    const Range rows = box.rows.piece(i, rowStep);
    layout_.aRows.list(rows, aRows);
    if (packsA_) packRows(operands, rows.size(), depth);
    for (int64_t j = box.columns.first; j < box.columns.last; j += kernel_.panelWidth) {
      const int64_t corner = (i * layout_.columns) + j;
      kernel_.multiply({a, aRows, packsA_ ? stripDepth_.data() : aDepth,
                        panels + ((j - box.columns.first) * depth), operands.c + corner, cRows, rows.size(),
                        depth, box.columns.piece(j, kernel_.panelWidth).size(), accumulate,
                        finish.at(j, corner), &ahead});
    }
  }
}

/// Copies the rows that the worker's tables list into its strips, and points the table of rows at them.
void Product::packRows(const Operands& operands, int64_t rows, int64_t depth) const {
  int64_t* const aRows = aRows_.in(operands.workspace, operands.worker);
  for (int64_t i = 0; i < rows;) {
    int64_t length = 1;
    while (i + length < rows && (i + length) % stripRows != 0 && aRows[i + length] == aRows[i] + length)
      ++length;
    const int64_t place = (i / stripRows * stripRows * depth) + (i % stripRows);
    kernel_.copyRuns(strips_.in(operands.workspace, operands.worker) + place, stripRows,
                     operands.a + aRows[i], aDepth_.in(operands.workspace, operands.worker), depth, length);
    for (int64_t row = 0; row < length; ++row) aRows[i++] = place + row;
  }
}

}  // namespace trestle::cpu
