// What ranks_test.py needs a program for: ranks_run SCENE MODEL.ini [SECTION.KEY=VALUE...]
#include <cmath>

#include "engine/context.h"
#include "engine/engine.h"
#include "engine/ranks.h"
#include "graph/ops/collective.h"
#include "model/runner.h"
#include "test/support/remote.h"

namespace trestle::test {
namespace {

/// Stands in for a device's own collectives: it is replayed among other kernels, in any order that the
/// planner allows.
class Collective final : public Kernel {
 public:
  Collective(Call call, Stream& stream) : call_(std::move(call)), stream_(stream) {}

  void run(const Launch& launch) override {
    std::vector<float> from(call_.inputs[0].shape.count());
    std::vector<float> to(call_.outputs[0].shape.count());
    const bool inPlace = call_.op == &allReduceOp;
    stream_.download((inPlace ? to : from).data(), launch.inputs[0], call_.inputs[0].bytes());
    const auto other = call_.op == &allGatherOp ? Exchange::Kind::allGather : Exchange::Kind::reduceScatter;
    Ranks::world().transport().run({inPlace ? Exchange::Kind::allReduce : other, DType::f32, from.data(),
                                    to.data(), std::min(std::ssize(from), std::ssize(to))});
    stream_.upload(launch.outputs[0], to.data(), call_.outputs[0].bytes());
  }

 private:
  Call call_;
  Stream& stream_;
};

/// One of three.
class Gpu final : public Context {
 public:
  explicit Gpu(int number = 0) : number_(number) {}
  std::string detail() const override { return std::to_string(number_); }
  bool isGpu() const override { return true; }
  int deviceCount() const override { return 3; }

 private:
  int number_;
};

void printDevices(Model& model) {
  Engine& engines = Engine::Global();
  engines.registerContext("three", {.create = [] { return std::make_unique<Gpu>(); },
                                    .createOther = [](int number) { return std::make_unique<Gpu>(number); }});
  fmt::print("{}: GPUs {} {}, {} threads\n", Ranks::world().rank(),
             engines.getRegisteredContext("three").detail(), engines.getRegisteredContext("three:1").detail(),
             model.runner().runtime.options.threads);
}

/// 23 samples for a model with 6 inputs and 3 classes.
std::unique_ptr<Dataset> generated(int phase) {
  return createDataset([phase, sample = 0](float** inputs, float** labels, bool* last) mutable {
    for (int i = 0; i < 6; ++i) inputs[0][i] = std::sin(static_cast<float>(phase + (sample * (i + 1))));
    labels[0][sample % 3] = 1;
    sample = (sample + 1) % 23;
    *last = sample == 0;
    return 0;
  });
}

void play(const std::string& scene, const std::string& file, const std::vector<std::string>& overrides) {
  const int rank = Ranks::world().rank();
  if (scene == "own_collectives") {
    KernelFactory& factory = Engine::Global().getRegisteredContext(remoteEngine()).factory;
    for (const Op* op : {&allReduceOp, &reduceScatterOp, &allGatherOp}) {
      factory.add(*op, {.create = [](const Call& call, Stream& stream) {
        return std::make_unique<Collective>(call, stream);
      }});
    }
  }
  Model model;
  model.loadFromConfig(file, overrides);
  if (scene == "devices") printDevices(model);
  if (scene == "cores") std::puts(Engine::Global().getRegisteredContext("cpu").detail().c_str());
  if (scene.ends_with("generator"))
    model.setDataset(DatasetMode::train, generated(scene == "unseeded_generator" ? rank : 0));
  model.train();
  if (scene == "generator") {
    // What one rank does alone must not disturb the others, and sharded state must survive a file.
    if (rank == 0) model.inference({Array(DType::f32, {500, 6})});
    model.save("between.safetensors");
    model.load("between.safetensors");
    model.train({"continue_train=true", "epochs=4"});
  }
  if (scene != "lone_save" || rank == 0) model.save("out.safetensors");
}

}  // namespace
}  // namespace trestle::test

int main(int argc, char** argv) {
  try {
    trestle::test::play(argv[1], argv[2], {argv + 3, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
