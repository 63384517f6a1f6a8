// The C functions for layers, optimizers, schedules and data sets.
#include "api/c/objects.h"

namespace trestle::c {

std::vector<std::string> settingsOf(va_list list) {
  std::vector<std::string> settings;
  while (const char* setting = va_arg(list, const char*)) settings.emplace_back(setting);
  return settings;
}

DatasetMode modeOf(ml_train_dataset_mode_e mode) {
  const auto number = static_cast<unsigned int>(mode);
  if (number > ML_TRAIN_DATASET_MODE_TEST) throw InputError("{} is not an ml_train_dataset_mode_e", number);
  return static_cast<DatasetMode>(number);
}

}  // namespace trestle::c

using namespace trestle;
using namespace trestle::c;

namespace {

using Scheduler = LearningRateScheduler;

void setSource(Sources& sources, DatasetMode mode, std::shared_ptr<Dataset> dataset,
               std::shared_ptr<void*> userData = nullptr) {
  sources.datasets[static_cast<size_t>(mode)] = std::move(dataset);
  sources.userData[static_cast<size_t>(mode)] = std::move(userData);
}

void addSource(Sources& sources, DatasetMode mode, const char* path) {
  setSource(sources, mode, createDataset(ml::train::DatasetType::FILE, nonNull(path, "path")));
}

void addSource(Sources& sources, DatasetMode mode, ml_train_datagen_cb generator, void* data = nullptr) {
  nonNull(generator, "generator");
  const auto userData = std::make_shared<void*>(data);
  const auto generate = [=](float** inputs, float** labels, bool* last) {
    return generator(inputs, labels, last, *userData);
  };
  setSource(sources, mode, createDataset(generate), userData);
}

template <class Source>
int createWith(ml_train_dataset_h* dataset, Source train, Source valid, Source test) {
  return create<Sources>(dataset, [&] {
    auto sources = std::make_shared<Sources>();
    addSource(*sources, DatasetMode::train, train);
    if (valid != nullptr) addSource(*sources, DatasetMode::valid, valid);
    if (test != nullptr) addSource(*sources, DatasetMode::test, test);
    return sources;
  });
}

/// For one mode, which must have a source, or else for all that have one.
void configure(Sources& sources, std::optional<DatasetMode> only, va_list list) {
  std::vector<std::string> settings;
  std::optional<void*> userData;
  while (const char* setting = va_arg(list, const char*)) {
    if (toLower(trim(setting)) == "user_data") {
      userData = nonNull(va_arg(list, void*), "the pointer after user_data");
    } else {
      settings.emplace_back(setting);
    }
  }
  for (size_t mode = 0; mode < sources.datasets.size(); ++mode) {
    if (only ? mode != static_cast<size_t>(*only) : !sources.datasets[mode]) continue;
    if (!sources.datasets[mode])
      throw InputError("the data set has no file or generator for [{}] yet", sectionName(*only));
    if (userData && !sources.userData[mode]) throw InputError("only a generator takes user_data");
    sources.datasets[mode]->setProperty(settings);
    if (userData) *sources.userData[mode] = *userData;
  }
}

}  // namespace

int ml_train_layer_create(ml_train_layer_h* layer, ml_train_layer_type_e type) {
  return create<Layer>(layer, [&] { return createLayer(static_cast<ml::train::LayerType>(type)); });
}

int ml_train_layer_create_by_name(ml_train_layer_h* layer, const char* type) {
  return create<Layer>(layer, [&] { return createLayer(nonNull(type, "type")); });
}

int ml_train_layer_destroy(ml_train_layer_h layer) { return destroyHandle<Layer>(layer); }

int ml_train_layer_set_property(ml_train_layer_h layer, ...) {
  TRESTLE_WITH_LIST(layer, valueOf<Layer>(layer)->setProperty(settingsOf(list)));
}

int ml_train_layer_set_property_with_single_param(ml_train_layer_h layer, const char* settings) {
  return ml_train_layer_set_property(layer, settings, nullptr);
}

int ml_train_optimizer_create(ml_train_optimizer_h* optimizer, ml_train_optimizer_type_e type) {
  return create<Optimizer>(optimizer,
                           [&] { return createOptimizer(static_cast<ml::train::OptimizerType>(type)); });
}

int ml_train_optimizer_create_by_name(ml_train_optimizer_h* optimizer, const char* type) {
  return create<Optimizer>(optimizer, [&] { return createOptimizer(nonNull(type, "type")); });
}

int ml_train_optimizer_destroy(ml_train_optimizer_h optimizer) { return destroyHandle<Optimizer>(optimizer); }

int ml_train_optimizer_set_property(ml_train_optimizer_h optimizer, ...) {
  TRESTLE_WITH_LIST(optimizer, valueOf<Optimizer>(optimizer)->setProperty(settingsOf(list)));
}

int ml_train_optimizer_set_property_with_single_param(ml_train_optimizer_h optimizer, const char* settings) {
  return ml_train_optimizer_set_property(optimizer, settings, nullptr);
}

int ml_train_optimizer_set_lr_scheduler(ml_train_optimizer_h optimizer, ml_train_lr_scheduler_h scheduler) {
  return adopt<Optimizer, Scheduler>(optimizer, scheduler, std::mem_fn(&Optimizer::setLearningRateScheduler));
}

int ml_train_lr_scheduler_create(ml_train_lr_scheduler_h* scheduler, ml_train_lr_scheduler_type_e type) {
  return create<Scheduler>(scheduler, [&] {
    return createLearningRateScheduler(static_cast<ml::train::LearningRateSchedulerType>(type));
  });
}

int ml_train_lr_scheduler_create_by_name(ml_train_lr_scheduler_h* scheduler, const char* type) {
  return create<Scheduler>(scheduler, [&] { return createLearningRateScheduler(nonNull(type, "type")); });
}

int ml_train_lr_scheduler_destroy(ml_train_lr_scheduler_h scheduler) {
  return destroyHandle<Scheduler>(scheduler);
}

int ml_train_lr_scheduler_set_property(ml_train_lr_scheduler_h scheduler, ...) {
  TRESTLE_WITH_LIST(scheduler, valueOf<Scheduler>(scheduler)->setProperty(settingsOf(list)));
}

int ml_train_lr_scheduler_set_property_with_single_param(ml_train_lr_scheduler_h scheduler,
                                                         const char* settings) {
  return ml_train_lr_scheduler_set_property(scheduler, settings, nullptr);
}

int ml_train_dataset_create(ml_train_dataset_h* dataset) {
  return create<Sources>(dataset, [] { return std::make_shared<Sources>(); });
}

int ml_train_dataset_create_with_file(ml_train_dataset_h* dataset, const char* train, const char* valid,
                                      const char* test) {
  return createWith(dataset, train, valid, test);
}

int ml_train_dataset_create_with_generator(ml_train_dataset_h* dataset, ml_train_datagen_cb train,
                                           ml_train_datagen_cb valid, ml_train_datagen_cb test) {
  return createWith(dataset, train, valid, test);
}

int ml_train_dataset_destroy(ml_train_dataset_h dataset) { return destroyHandle<Sources>(dataset); }

int ml_train_dataset_add_file(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode, const char* path) {
  return guarded([&] { addSource(*valueOf<Sources>(dataset), modeOf(mode), path); });
}

int ml_train_dataset_add_generator(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode,
                                   ml_train_datagen_cb generator, void* user_data) {
  return guarded([&] { addSource(*valueOf<Sources>(dataset), modeOf(mode), generator, user_data); });
}

int ml_train_dataset_add_by_name(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode, const char* type) {
  return guarded(
      [&] { setSource(*valueOf<Sources>(dataset), modeOf(mode), createDataset(nonNull(type, "type"))); });
}

int ml_train_dataset_set_property(ml_train_dataset_h dataset, ...) {
  TRESTLE_WITH_LIST(dataset, configure(*valueOf<Sources>(dataset), std::nullopt, list));
}

int ml_train_dataset_set_property_for_mode(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode, ...) {
  TRESTLE_WITH_LIST(mode, configure(*valueOf<Sources>(dataset), modeOf(mode), list));
}

int ml_train_dataset_set_property_for_mode_with_single_param(ml_train_dataset_h dataset,
                                                             ml_train_dataset_mode_e mode,
                                                             const char* settings) {
  return ml_train_dataset_set_property_for_mode(dataset, mode, settings, nullptr);
}
