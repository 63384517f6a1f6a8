// Rotary embedding at given places, as generation has it. Loops are slow over pairs of columns.
#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/rotate.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

/// Turns the heads of one row, which lie side by side.
void turn(float* y, const float* x, int64_t heads, const std::vector<float>& paces, float place,
          bool halves) {
  const int64_t pairs = std::ssize(paces);
  for (int64_t i = 0; i < pairs; i += lanes) {
    const int64_t count = std::min(pairs - i, lanes);
    const Vector angles = hn::Mul(load(paces.data() + i, count), splat(place));
    const Vector c = math::cos(angles);
    const Vector s = math::sin(angles);
    // The two vectors that hold these pairs.
    const int64_t apart = halves ? pairs : count;
    for (int64_t head = 0, at = halves ? i : 2 * i; head < heads; ++head, at += 2 * pairs) {
      const float* from = x + at;
      float spare[2 * lanes];
      if (!halves && count < lanes) {
        std::fill(std::copy_n(from, 2 * count, spare), std::end(spare), 0);
        from = spare;
      }
      Vector a = load(from, count);
      Vector b = load(from + apart, count);
      if (!halves) hn::LoadInterleaved2(floats, from, a, b);
      const Vector first = hn::NegMulAdd(b, s, hn::Mul(a, c));
      const Vector second = hn::MulAdd(b, c, hn::Mul(a, s));
      if (halves) {
        store(first, y + at, count);
        store(second, y + at + apart, count);
      } else {
        hn::StoreInterleaved2(first, second, floats, count < lanes ? spare : y + at);
        if (count < lanes) std::copy_n(spare, 2 * count, y + at);
      }
    }
  }
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {
namespace {

HWY_EXPORT(turn);

/// By how much each pair turns from one place to the next.
std::vector<float> pacesOf(const Attrs& attrs, int64_t pairs) {
  std::vector<float> paces;
  for (int64_t i = 0; i < pairs; ++i) {
    double pace = std::pow(attrs.real("base"), -static_cast<double>(i) / static_cast<double>(pairs));
    if (attrs.has("factor")) {
      const double turns = pace * attrs.real("context") / (2 * std::numbers::pi);
      const double few = attrs.real("few_turns");
      const double kept = std::clamp((turns - few) / (attrs.real("many_turns") - few), 0.0, 1.0);
      pace = std::lerp(pace / attrs.real("factor"), pace, kept);
    }
    paces.push_back(static_cast<float>(pace * attrs.real("sign")));
  }
  return paces;
}

/// x is [samples, rows, heads, width].
class RotateKernel final : public Kernel {
 public:
  RotateKernel(const Call& call, int threads)
      : x_(call.inputs[0]),
        places_(call.inputs[1]),
        paces_(pacesOf(call.attrs, x_.shape[3] / 2)),
        halves_(call.attrs.integer("halves") != 0),
        workers_(workersFor(threads, static_cast<double>(x_.shape.count()))) {}

  void run(const Launch& launch) override {
    parallel(workers_, [&](int worker) {
      const Dims& shape = x_.shape;
      for (auto [number, last] = Range{0, shape[0] * shape[1]}.share(worker, workers_); number < last;
           ++number) {
        const auto offset = [&](const Dims& strides) {
          return (number / shape[1] * strides[0]) + (number % shape[1] * strides[1]);
        };
        const int64_t place = static_cast<const int64_t*>(launch.inputs[1])[offset(places_.strides)];
        float* const y = static_cast<float*>(launch.outputs[0]) + (number * shape[2] * shape[3]);
        const float* const x = static_cast<const float*>(launch.inputs[0]) + offset(x_.strides);
        HWY_DYNAMIC_DISPATCH(turn)(y, x, shape[2], paces_, static_cast<float>(place), halves_);
      }
    });
  }

 private:
  Operand x_;
  Operand places_;
  std::vector<float> paces_;
  bool halves_;
  int workers_;
};

/// Without places, the definition's tables are constants, and it fuses with its neighbours.
bool claim(Call& call) {
  Operand& x = call.inputs[0];
  if (call.inputs.size() != 2 || x.dtype != DType::f32 || x.shape.size() != 4 ||
      call.attrs.integer("axis") != -3 ||
      call.inputs[1].type() != TensorType{DType::i64, x.shape.slice(0, 2)})
    return false;
  if (x.strides[3] != 1 || (x.shape[2] > 1 && x.strides[2] != x.shape[3])) x.require(allAxes(4));
  call.outputs[0].require(allAxes(4));
  return true;
}

}  // namespace

KernelRule rotateRule() {
  return {claim, [](const Call& call, Stream& stream) {
            return std::make_unique<RotateKernel>(call, threadsOf(stream));
          }};
}

}  // namespace trestle::cpu
#endif
