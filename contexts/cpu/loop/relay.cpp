// A leg is a function that takes eight vectors as arguments, and ends by jumping to the next leg.
#include "contexts/cpu/loop/relay.h"

#include <map>

#include "contexts/cpu/loop/program.h"
#include "contexts/cpu/team.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/loop/relay.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

using Leg = Relay::Leg;
using Kind = Step::Kind;
using Erased = decltype(Leg::function);

/// As many as calling conventions pass in registers.
using Held = std::make_integer_sequence<int, 8>;
constexpr int64_t grain = Held::size() * lanes;
template <int>
using Numbered = Vector;

/// An argument of a leg, from a block of the tile on. One that the leg does not read may have no valid
/// address.
class Operand {
 public:
  HWY_INLINE Operand(const Leg& leg, int number, std::byte* const* values, int64_t block)
      : step_(leg.steps[number]),
        start_(block * step_),
        tile_(reinterpret_cast<float*>(values[leg.values[number]])) {}

  HWY_INLINE float* at(int64_t vector) const {
    return tile_ + start_ + (vector * lanes / blockLength * step_) + (vector * lanes % blockLength);
  }
  HWY_INLINE int64_t step() const { return step_; }

 private:
  int64_t step_;
  int64_t start_;
  float* tile_;
};

template <class Sequence>
struct Runner;

template <int... i>
struct Runner<std::integer_sequence<int, i...>> {
  using Function = void (*)(const Leg*, std::byte* const*, int64_t, Numbered<i>...);

  static void run(const Leg* legs, std::byte* const* values, int64_t length) {
    for (int64_t done = 0; done < length; done += grain)
      reinterpret_cast<Function>(legs->function)(legs, values, done / blockLength, splat(0 * i)...);
  }

  template <class Action>
  static HWY_FLATTEN void leg(const Leg* own, std::byte* const* values, int64_t block, Numbered<i>... v) {
    const Operand operands[mostArguments]{{*own, 0, values, block},
                                          {*own, 1, values, block},
                                          {*own, 2, values, block},
                                          {*own, 3, values, block}};
    ((v = Action::apply(v, operands, i)), ...);
    reinterpret_cast<Function>(own[1].function)(own + 1, values, block, v...);
  }

  static void stop(const Leg* /*own*/, std::byte* const* /*values*/, int64_t /*block*/,
                   Numbered<i>... /*v*/) {}
};

/// `held` has a bit for each argument that is in the registers.
template <auto formula, unsigned held, int... numbers>
struct Apply {
  static HWY_INLINE Vector apply(Vector v, const Operand* operands, int i) {
    return formula(((held >> numbers) % 2 != 0 ? v : load(operands[numbers].at(i)))...);
  }
};

template <bool adds>
struct Store {
  static HWY_INLINE Vector apply(Vector v, const Operand* operands, int i) {
    store(adds ? hn::Add(load(operands[0].at(i)), v) : v, operands[0].at(i));
    return v;
  }
};

/// The second step is how far ahead.
template <bool writes>
struct Fetch {
  static HWY_INLINE Vector apply(Vector v, const Operand* operands, int i) {
    if (i * lanes * sizeof(float) % cacheLine == 0)
      __builtin_prefetch(operands[0].at(i) + operands[1].step(), writes ? 1 : 0);
    return v;
  }
};

/// The compiler makes this the vector form of a scalar formula.
template <float (*formula)(float, float, float), class... Rest>
HWY_INLINE Vector byLane(Vector first, Rest... rest) {
  float x[3][lanes] = {};
  int count = 0;
  store(first, x[count++]);
  (store(rest, x[count++]), ...);
  float y[lanes];
#pragma GCC unroll 1
  for (int64_t i = 0; i < lanes; ++i) y[i] = formula(x[0][i], x[1][i], x[2][i]);
  return load(y);
}

HWY_INLINE Vector same(Vector x) { return x; }
HWY_INLINE Vector multiplyAdd(Vector a, Vector b, Vector c) { return hn::MulAdd(a, b, c); }
HWY_INLINE Vector multiplySubtract(Vector a, Vector b, Vector c) { return hn::MulSub(a, b, c); }
HWY_INLINE Vector subtractProduct(Vector a, Vector b, Vector c) { return hn::NegMulAdd(a, b, c); }
HWY_INLINE Vector selectLess(Vector a, Vector b, Vector c, Vector d) {
  return hn::IfThenElse(hn::Lt(a, b), c, d);
}
HWY_INLINE Vector selectLessEqual(Vector a, Vector b, Vector c, Vector d) {
  return hn::IfThenElse(hn::Le(a, b), c, d);
}

template <class Action>
Erased erased() {
  return reinterpret_cast<Erased>(Runner<Held>::leg<Action>);
}

/// For each primitive that has legs, those by the set of arguments that are held.
class Catalogue : public std::map<Compute, std::map<unsigned, Erased>> {
 public:
  Catalogue() {
    add<same, 0>(all_.conversion(DType::f32, DType::f32));
    add<math::exp, 0>(all_.formula(Prim::exp, DType::f32));
    add<math::expm1, 0>(all_.formula(Prim::expm1, DType::f32));
    add<math::erf, 0>(all_.formula(Prim::erf, DType::f32));
    add<math::gelu, 0>(all_.pair(Pair::gelu));
    add<math::tanh, 0>(all_.formula(Prim::tanh, DType::f32));
    add<math::sigmoid, 0>(all_.formula(Prim::sigmoid, DType::f32));
    add<multiplyAdd, 0, 1, 2>(all_.pair(Pair::multiplyAdd));
    add<multiplySubtract, 0, 1, 2>(all_.pair(Pair::multiplySubtract));
    add<subtractProduct, 0, 1, 2>(all_.pair(Pair::subtractProduct));
    add<selectLess, 0, 1, 2, 3>(all_.pair(Pair::selectLess));
    add<selectLessEqual, 0, 1, 2, 3>(all_.pair(Pair::selectLessEqual));
#define X(name, arity, formula) addFormula<primitives::name<float>, arity>(Prim::name);
    TRESTLE_NUMBER_PRIMITIVES(X)
    X(divide, 2, ) X(negate, 1, ) X(abs, 1, ) X(relu, 1, ) X(sqrt, 1, )
#undef X
  }

 private:
  template <auto formula, int... numbers>
  void add(Compute compute) {
    auto& legs = (*this)[compute] = {{1U << numbers, erased<Apply<formula, 1U << numbers, numbers...>>()}...};
    if constexpr (sizeof...(numbers) == 2) legs[3] = erased<Apply<formula, 3, numbers...>>();
  }

  template <float (*formula)(float, float, float), int arity>
  void addFormula(Prim prim) {
    const Compute compute = all_.formula(prim, DType::f32);
    if constexpr (arity == 1) add<byLane<formula>, 0>(compute);
    if constexpr (arity == 2) add<byLane<formula, Vector>, 0, 1>(compute);
    if constexpr (arity == 3) add<byLane<formula, Vector, Vector>, 0, 1, 2>(compute);
  }

  const Primitives& all_ = tilePrimitives();
};

class Builder {
 public:
  Builder(std::span<Step> steps, size_t values, bool fetches)
      : steps_(steps), inMemory_(values), fetches_(fetches) {}

  std::vector<Relay> build() {
    // Without optimisation each leg takes a frame of the stack.
    constexpr size_t mostSteps = 64;
    std::vector<Relay> relays;
    // Backwards, since a step's value is stored only if a later step loads it.
    for (size_t last = steps_.size(), first = 0; last > 0; last = first) {
      for (first = last; first > 0 && last - first < mostSteps && hasLeg(steps_[first - 1]);) --first;
      if (last - first > 1) {
        relays.push_back(relayOf(first, last));
        continue;
      }
      first = last - 1;
      for (int a = 0; a < steps_[first].arity; ++a) inMemory_[steps_[first].arguments[a]] = true;
    }
    std::ranges::reverse(relays);
    return relays;
  }

 private:
  bool hasLeg(const Step& step) const {
    if (step.isFlat || grain < blockLength) return false;
    if (step.kind == Kind::accumulate) return step.reducer.accumulate == sum_;
    return step.kind == Kind::compute && catalogue().contains(step.compute);
  }

  static const Catalogue& catalogue() {
    static const Catalogue all;
    return all;
  }

  /// The value that the step before `number` leaves in the registers, or -1.
  int heldBefore(size_t number, size_t first) const {
    if (number == first) return -1;
    const Step& step = steps_[number - 1];
    return step.kind == Kind::accumulate ? step.arguments[0] : step.value;
  }

  Relay relayOf(size_t first, size_t last) {
    Relay relay{
        first, last, {}, {{reinterpret_cast<Erased>(Runner<Held>::stop)}}, 0, grain, Runner<Held>::run};
    for (size_t number = last; number-- > first;) {
      const Step& step = steps_[number];
      const auto arguments = std::span(step.arguments).first(step.arity);
      const auto found = std::ranges::find(arguments, heldBefore(number, first));
      const auto place = found == arguments.end() ? 0 : found - arguments.begin();
      const unsigned held = step.arity == 2 && arguments[0] == arguments[1] ? 3 : 1U << place;
      if (step.kind == Kind::accumulate) {
        relay.legs.push_back({erased<Store<true>>(), {step.value}, {blockLength}});
      } else {
        if (inMemory_[step.value]) {
          relay.stored.push_back(number);
          relay.legs.push_back({erased<Store<false>>(), {step.value}, {blockLength}});
        }
        relay.legs.push_back({catalogue().at(step.compute).at(held), step.arguments, step.steps});
      }
      const bool loads = found == arguments.end();
      if (loads) relay.legs.push_back({erased<Apply<same, 0, 0>>(), step.arguments, step.steps});
      for (int a = 0; a < step.arity; ++a) {
        if (loads || (held >> a) % 2 == 0) inMemory_[arguments[a]] = true;
      }
    }
    for (size_t number = 0; number < last; ++number) {
      Step& step = steps_[number];
      const auto reads = [&](const Step& reader) {
        return std::ranges::count(std::span(reader.arguments).first(reader.arity), step.value) > 0;
      };
      const bool writes = number >= first;
      if (step.access < 0 || step.isFlat || step.isFetched ||
          (!writes &&
           (step.kind != Kind::load || std::ranges::none_of(steps_.subspan(first, last - first), reads))))
        continue;
      step.isFetched = true;
      if (fetches_ && writes) ++relay.outputFetches;
      constexpr int usualLead = 768;
      if (fetches_)
        relay.legs.push_back({writes ? erased<Fetch<true>>() : erased<Fetch<false>>(),
                              {step.value},
                              {blockLength, step.lead > 0 ? step.lead : usualLead}});
    }
    std::ranges::reverse(relay.legs);
    return relay;
  }

  std::span<Step> steps_;
  std::vector<bool> inMemory_;
  bool fetches_;
  decltype(Reducer::accumulate) sum_ = tilePrimitives().reducer(Prim::add, DType::f32).accumulate;
};

void buildRelays(std::span<Step> steps, size_t values, bool fetches, std::vector<Relay>& relays) {
  relays = Builder(steps, values, fetches).build();
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(buildRelays);
std::vector<Relay> findRelays(std::span<Step> steps, size_t values, bool fetches) {
  std::vector<Relay> relays;
  HWY_DYNAMIC_DISPATCH(buildRelays)(steps, values, fetches, relays);
  return relays;
}

void orderForRelays(std::vector<Step>& steps, size_t values) {
  constexpr ptrdiff_t farthest = 64;
  const auto rest = std::ranges::stable_partition(steps, [](const Step& step) { return step.arity == 0; });
  std::vector<bool> pending(values);
  for (const Step& step : rest) pending[step.value] = true;
  for (auto step = rest.begin(); step != rest.end(); ++step) {
    pending[step->value] = false;
    const int held = step->kind == Step::Kind::accumulate ? step->arguments[0] : step->value;
    const auto end = step + std::min(farthest, rest.end() - step);
    // Stores stay last: an output may be an input's memory.
    const auto next = std::find_if(step + 1, end, [&](const Step& later) {
      const auto arguments = std::span(later.arguments).first(later.arity);
      return later.kind != Step::Kind::store && std::ranges::count(arguments, held) > 0 &&
             std::ranges::none_of(arguments, [&](int value) { return static_cast<bool>(pending[value]); });
    });
    if (next != end) std::rotate(step + 1, next, next + 1);
  }
}

}  // namespace trestle::cpu
#endif
