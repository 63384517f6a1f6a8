// The ml_train_model_ functions.
#include <cmath>
#include <sstream>

#include "api/c/objects.h"
#include "api/c/tensors.h"
#include "data/fit.h"
#include "model/inference.h"
#include "model/runner.h"

using namespace trestle;
using namespace trestle::c;

namespace {

static_assert(static_cast<int>(ModelFormat::MODEL_FORMAT_SAFETENSORS) == ML_TRAIN_MODEL_FORMAT_SAFETENSORS);

void compileWith(Model& model, const std::vector<std::string>& settings) {
  model.setProperty(settings);
  model.compile();
}

std::shared_ptr<Layer> layerOf(const Model& model, const char* name) {
  std::shared_ptr<Layer> layer;
  model.getLayer(nonNull(name, "the layer's name"), &layer);
  return layer;
}

int describe(ml_train_model_h model, std::vector<TensorDim> (Model::*shapes)(), ml_tensors_info_h* info) {
  return guarded([&] {
    nonNull(info, "info");
    std::vector<TensorsInfo::Entry> tensors;
    for (const TensorDim& shape : (*valueOf<Model>(model).*shapes)()) tensors.push_back({"", shape.dims()});
    *info = publishInfo(std::move(tensors));
  });
}

std::vector<NamedArray> weightsOf(Model& model, const char* layer) {
  model.compile();
  std::vector<NamedArray> weights;
  for (const std::string& name : layerOf(model, layer)->weightNames())
    weights.push_back({name, model.getWeight(name)});
  return weights;
}

}  // namespace

int ml_train_model_construct(ml_train_model_h* model) {
  return create<Model>(model, [] { return createModel(); });
}

int ml_train_model_construct_with_conf(const char* path, ml_train_model_h* model) {
  return create<Model>(model, [&] {
    std::unique_ptr<Model> made = createModel();
    made->loadFromConfig(nonNull(path, "path"));
    return made;
  });
}

int ml_train_model_destroy(ml_train_model_h model) { return destroyHandle<Model>(model); }

int ml_train_model_add_layer(ml_train_model_h model, ml_train_layer_h layer) {
  return adopt<Model, Layer>(model, layer, [](Model& owner, const std::shared_ptr<Layer>& part) {
    if (owner.findLayer(part->getName())) throw part->error("has the name of an earlier layer");
    owner.addLayer(part);
  });
}

int ml_train_model_get_layer(ml_train_model_h model, const char* name, ml_train_layer_h* layer) {
  return guarded([&] {
    nonNull(layer, "layer");
    const auto owner = find<Handle<Model>>(model);
    const std::shared_ptr<Layer> wanted = layerOf(*owner->value, name);
    const auto known = std::ranges::find_if(owner->parts, [&](const std::shared_ptr<Object>& part) {
      const auto* other = dynamic_cast<const Handle<Layer>*>(part.get());
      return other != nullptr && other->value == wanted;
    });
    if (known != owner->parts.end()) {
      *layer = (*known)->handle;
      return;
    }
    const auto& part = owner->parts.emplace_back(std::make_shared<Handle<Layer>>(wanted));
    part->owner = owner.get();
    *layer = publish(part);
  });
}

int ml_train_model_set_optimizer(ml_train_model_h model, ml_train_optimizer_h optimizer) {
  return adopt<Model, Optimizer>(model, optimizer, std::mem_fn(&Model::setOptimizer));
}

int ml_train_model_set_dataset(ml_train_model_h model, ml_train_dataset_h dataset) {
  return adopt<Model, Sources>(model, dataset, [](Model& owner, const std::shared_ptr<Sources>& part) {
    const auto& datasets = part->datasets;
    if (datasets == Sources().datasets)
      throw InputError("the data set is empty; add a file or a generator first");
    for (size_t mode = 0; mode < datasets.size(); ++mode) {
      if (datasets[mode]) owner.setDataset(static_cast<DatasetMode>(mode), datasets[mode]);
    }
  });
}

int ml_train_model_compile(ml_train_model_h model, ...) {
  TRESTLE_WITH_LIST(model, compileWith(*valueOf<Model>(model), settingsOf(list)));
}

int ml_train_model_compile_with_single_param(ml_train_model_h model, const char* settings) {
  return ml_train_model_compile(model, settings, nullptr);
}

int ml_train_model_run(ml_train_model_h model, ...) {
  TRESTLE_WITH_LIST(model, valueOf<Model>(model)->train(settingsOf(list)));
}

int ml_train_model_run_with_single_param(ml_train_model_h model, const char* settings) {
  return ml_train_model_run(model, settings, nullptr);
}

int ml_train_model_save(ml_train_model_h model, const char* path, ml_train_model_format_e format) {
  return guarded(
      [&] { valueOf<Model>(model)->save(nonNull(path, "path"), static_cast<ModelFormat>(format)); });
}

int ml_train_model_load(ml_train_model_h model, const char* path, ml_train_model_format_e format) {
  return guarded(
      [&] { valueOf<Model>(model)->load(nonNull(path, "path"), static_cast<ModelFormat>(format)); });
}

int ml_train_model_get_summary(ml_train_model_h model, ml_train_summary_type_e verbosity, char** summary) {
  return guarded([&] {
    nonNull(summary, "summary");
    std::ostringstream text;
    valueOf<Model>(model)->summarize(text, verbosity);
    *summary = copyForCaller(text.str());
  });
}

int ml_train_model_get_weight(ml_train_model_h model, const char* layer, ml_tensors_data_h* weights,
                              ml_tensors_info_h* info) {
  const int status = guarded([&] {
    nonNull(weights, "weights");
    nonNull(info, "info");
    *weights = publishData(weightsOf(*valueOf<Model>(model), layer));
  });
  return status == ML_ERROR_NONE ? ml_tensors_data_get_info(*weights, info) : status;
}

int ml_train_model_set_weight(ml_train_model_h model, const char* layer, ml_tensors_data_h weights) {
  return guarded([&] {
    const std::shared_ptr<Model> owner = valueOf<Model>(model);
    const auto given = find<TensorsData>(weights);
    const std::vector<NamedArray> present = weightsOf(*owner, layer);
    const auto shape = [](const NamedArray& weight) { return toColonString(weight.array.shape()); };
    if (!std::ranges::equal(given->tensors, present, {}, shape, shape)) {
      std::vector<std::string> shapes;
      std::ranges::transform(present, std::back_inserter(shapes), shape);
      throw InputError("[{}] needs {} weights, shaped {}", layer, shapes.size(), join(shapes));
    }
    for (size_t i = 0; i < present.size(); ++i) owner->setWeight(present[i].name, given->tensors[i].array);
  });
}

int ml_train_model_get_input_tensors_info(ml_train_model_h model, ml_tensors_info_h* info) {
  return describe(model, &Model::getInputDimension, info);
}

int ml_train_model_get_output_tensors_info(ml_train_model_h model, ml_tensors_info_h* info) {
  return describe(model, &Model::getOutputDimension, info);
}

int ml_train_model_inference(ml_train_model_h model, ml_tensors_data_h inputs, ml_tensors_data_h* outputs) {
  return guarded([&] {
    nonNull(outputs, "outputs");
    const auto given = find<TensorsData>(inputs);
    // They are read where they lie.
    std::vector<SharedArray> arrays;
    for (const auto& [name, array] : given->tensors)
      arrays.push_back({fmt::format("input {}", arrays.size()), array.type(), {given, array.bytes().data()}});
    const auto own = valueOf<Model>(model);
    std::vector<NamedArray> results;
    for (Array& result :
         infer(*own, *fitArrays(arrays, own->runner().network.inputFields(), Batching::optional)))
      results.push_back({"", std::move(result)});
    *outputs = publishData(std::move(results));
  });
}

int ml_train_model_evaluate(ml_train_model_h model, ml_train_dataset_mode_e mode, double* loss,
                            double* accuracy) {
  return guarded([&] {
    const RunStats stats = valueOf<Model>(model)->evaluate(modeOf(mode));
    if (loss != nullptr) *loss = stats.loss;
    if (accuracy != nullptr) *accuracy = stats.accuracy.value_or(NAN);
  });
}
