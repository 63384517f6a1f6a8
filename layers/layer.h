// A layer is typed properties and a `forward` in ops. It has no backward pass, kernel or device.
#pragma once

#include "graph/scalar.h"
#include "graph/tensor.h"
#include "layers/property.h"
#include "layers/tensor_dim.h"

namespace trestle {

class Decoding;

struct WeightSpec {
  std::string name;
  /// B:C:H:W, as in weight files.
  Dims shape;
  /// One of initializerKind()'s names.
  std::string initializer = "zeros";
  /// False for state that the layer updates itself, such as a moving mean.
  bool hasGradient = true;
  /// The gradient gains this times the weight, unless the optimizer has a decay of its own.
  double decay = 0;
  /// The gradient gains this times the weight, and the loss half of this times the sum of its squares.
  double l2 = 0;
  /// Never trained, though a .bin file holds moments for it.
  bool frozen = false;
  /// Multiplies the first values.
  double scale = 1;
};

/// What a layer may ask of the model while it is being traced. A layer is traced once for each plan.
class Pass {
 public:
  Pass() = default;
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  virtual ~Pass() = default;

  virtual bool training() const = 0;
  virtual int64_t batchSize() const = 0;
  /// An f32 weight, created the first time. Weight files follow the order of these calls.
  virtual Tensor weight(const WeightSpec& spec) = 0;
  /// Changes a weight that has no gradient, for the next step. Layers that share it change it in turn.
  virtual void update(const Tensor& weight, const std::function<Tensor(const Tensor& value)>& change) = 0;
  /// Maps over x with a number between 0 and 1 for each element, new at each step.
  virtual Tensor mapRandom(const std::function<Scalar(Scalar x, Scalar uniform)>& formula,
                           const Tensor& x) = 0;
  /// Such numbers themselves, as f32.
  Tensor uniform(const Dims& shape);
  /// x as i64 ids, with fractions dropped. If one is negative or not below `count`, the run stops with an
  /// error. A model input that is used this way is never scaled like pixels.
  virtual Tensor ids(const Tensor& x, int64_t count) = 0;
  /// Null unless text is being generated, when H is only the newest rows; see layers/decoding.h.
  virtual Decoding* decoding() const { return nullptr; }
};

/// "C:H:W", for messages.
inline std::string sampleText(const Tensor& x) { return toColonString(x.shape().slice(1, 4)); }

/// A reference to a layer's output: `name` or `name(1)`.
struct Connection {
  std::string layer;
  int output = 0;

  bool operator==(const Connection&) const = default;
};
std::string toString(const Connection& connection);

class Layer;

/// The weights of a compiled model, as its layers reach them.
class WeightStore {
 public:
  struct Entry {
    std::string name;
    Dims shape;
  };

  virtual ~WeightStore() = default;
  virtual std::vector<Entry> list(const Layer& layer) = 0;
  virtual float* lend(const std::string& name) = 0;
  virtual void write(const Entry& weight, const float* values) = 0;
};

class Layer : public Configurable {
 public:
  struct Arity {
    size_t least = 1;
    size_t most = 1;
  };
  static constexpr size_t many = SIZE_MAX;

  /// Inputs and outputs are B:C:H:W.
  virtual Tensors forward(Pass& pass, const Tensors& inputs) const = 0;
  /// A layer that takes none is neither an input of the model nor connected to the one before it.
  virtual Arity inputCount() const { return {}; }
  /// Whether `name(n)` gives its one output for every n.
  virtual bool repeatsOutput() const { return false; }
  /// Whether `shared_from` may name that layer.
  virtual bool sharesWith(const Layer& owner) const { return owner.getType() == getType(); }

  std::string getName() const { return name.valueOr(""); }
  std::string label() const override { return name.has() ? "[" + *name + "]" : Configurable::label(); }
  /// Throws unless it was created by its type's name, as it must be to be copied or written to an INI file.
  void checkRegistered() const;
  static Kind<Connection> connectionKind();

  // These need a compiled model. Weights are in the order of a .bin file, and named "layer:weight".
  std::vector<std::string> weightNames() const;
  std::string getWeightName(unsigned int number) const;
  /// Valid as long as the model is. Each call on the model takes up what was written to them, and leaves them
  /// current; it compares them all to find out, which Model::getWeight and setWeights avoid.
  std::vector<float*> getWeights();
  void getWeights(std::vector<float*>& values, std::vector<TensorDim>& shapes);
  /// Copies the values of every weight.
  void setWeights(const std::vector<float*>& values);

  Property<std::string> name{this, "name", unset, "What other layers call it. In a file, the section's name.",
                             nameKind()};
  Property<std::vector<Connection>> inputLayers{this, "input_layers", unset,
                                                "Where its inputs come from; by default the layer before it.",
                                                kinds::listOf(connectionKind())};
  Property<std::vector<Dims>> inputShape{
      this, "input_shape", unset, "Makes it an input of the model. With input_layers, it is only checked.",
      kinds::listOf(kinds::shape())};
  Property<std::string> activation{this, "activation", unset, "Applied to the output.", activationKind()};
  Property<bool> flatten{this, "flatten", "false", "Flattens the output to 1:1:W, after the activation.",
                         kinds::boolean()};
  Property<bool> distribute{this, "distribute", "false",
                            "Runs on each row of a 1:H:W input, with the same weights.", kinds::boolean()};
  Property<bool> trainable{this, "trainable", "true",
                           "If false its weights stay as they are; gradients still pass through.",
                           kinds::boolean()};
  Property<std::string> sharedFrom{this, "shared_from", unset, "Uses that layer's weights.", nameKind()};
  Property<double> clipGradByNorm{this, "clip_grad_by_norm", "0",
                                  "Limits the joint norm of all clipped gradients; 0 is off.",
                                  kinds::number(0)};
  Property<std::string> engine{this, "engine", unset, "Where it runs; by default the model's engine.",
                               kinds::name()};
  Property<std::string> weightDtype{this, "weight_dtype", "fp32",
                                    "Weights are kept in fp32 either way; see the model's precision.",
                                    kinds::tensorType({"fp32", "fp16"})};
  Property<bool> packed{this, "packed", "true", "Has no effect; accepted for nntrainer's files.",
                        kinds::boolean()};
  Property<double> lossScale{this, "loss_scale", "1", "Has no effect; set it in [Model].",
                             kinds::number(0, kinds::unbounded, kinds::Ends::high)};

 private:
  friend class Model;

  static Kind<std::string> nameKind();
  static Kind<std::string> activationKind();
  std::shared_ptr<WeightStore> weightStore() const;

  std::weak_ptr<WeightStore> weightStore_;
};

/// A layer type registers itself: `const bool registered = layerTypes().add<MyLayer>("my_layer", "What it
/// does.");`
Registry<Layer>& layerTypes();
std::unique_ptr<Layer> createLayer(const std::string& type, const std::vector<std::string>& properties = {});

}  // namespace trestle
