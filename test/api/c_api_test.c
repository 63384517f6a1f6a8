// The C interface, from C. It writes its files to the current folder.
#include <math.h>
#include <nntrainer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int failures = 0;

static void expect(bool holds, int line, const char* text) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\n  the last error: %s\n", line, text, ml_train_get_last_error());
  ++failures;
}

static bool failed(int status, int expected, const char* part) {
  return (bool)(status == expected && strstr(ml_train_get_last_error(), part) != NULL);
}

#define EXPECT(condition) expect(condition, __LINE__, #condition)
#define OK(call) EXPECT((call) == ML_ERROR_NONE)
#define REFUSED(call, part) EXPECT(failed(call, ML_ERROR_INVALID_PARAMETER, part))

/// y = w x with w = 1. On the one sample (1, 0), each epoch halves w.
static ml_train_model_h halving(void) {
  ml_train_model_h model;
  ml_train_layer_h layer;
  ml_train_optimizer_h sgd;
  ml_train_lr_scheduler_h rate;
  OK(ml_train_model_construct(&model));
  OK(ml_train_layer_create(&layer, ML_TRAIN_LAYER_TYPE_FC));
  OK(ml_train_layer_set_property(layer, "name=fc", "input_shape=1:1:1", NULL));
  OK(ml_train_layer_set_property_with_single_param(layer,
                                                   "unit=1 | disable_bias=true | weight_initializer=ones"));
  OK(ml_train_model_add_layer(model, layer));
  OK(ml_train_lr_scheduler_create(&rate, ML_TRAIN_LR_SCHEDULER_TYPE_CONSTANT));
  OK(ml_train_lr_scheduler_set_property_with_single_param(rate, "learning_rate=0.25"));
  OK(ml_train_optimizer_create(&sgd, ML_TRAIN_OPTIMIZER_TYPE_SGD));
  OK(ml_train_optimizer_set_lr_scheduler(sgd, rate));
  OK(ml_train_model_set_optimizer(model, sgd));
  OK(ml_train_model_compile_with_single_param(model, "loss=mse | batch_size=2"));
  return model;
}

static float* valuesOf(ml_tensors_data_h data, size_t count) {
  void* values = NULL;
  size_t size = 0;
  OK(ml_tensors_data_get_tensor_data(data, 0, &values, &size));
  EXPECT(size == count * sizeof(float));
  return values;
}

static float weightOf(ml_train_model_h model) {
  ml_tensors_data_h data;
  ml_tensors_info_h info;
  char* name;
  OK(ml_train_model_get_weight(model, "fc", &data, &info));
  OK(ml_tensors_info_get_tensor_name(info, 0, &name));
  EXPECT(strcmp(name, "fc:weight") == 0);
  const float weight = *valuesOf(data, 1);
  free(name);
  OK(ml_tensors_data_destroy(data));
  OK(ml_tensors_info_destroy(info));
  return weight;
}

/// Returns the status that `data` points to.
static int oneSample(float** inputs, float** labels, bool* last, void* data) {
  inputs[0][0] = 1;
  labels[0][0] = 0;
  *last = true;
  return *(int*)data;
}

static void trainsFromAGenerator(void) {
  int status = 0;
  ml_train_dataset_h data;
  ml_train_model_h model = halving();
  OK(ml_train_dataset_create_with_generator(&data, oneSample, oneSample, NULL));
  OK(ml_train_dataset_set_property(data, "buffer_size=2", "user_data", &status, NULL));
  REFUSED(ml_train_dataset_set_property_for_mode(data, ML_TRAIN_DATASET_MODE_TEST, "buffer_size=2", NULL),
          "test_set");
  OK(ml_train_model_set_dataset(model, data));
  OK(ml_train_model_run(model, "epochs=2", "fsu=true", NULL));
  EXPECT(weightOf(model) == 0.25F);

  double loss;
  double accuracy;
  OK(ml_train_model_evaluate(model, ML_TRAIN_DATASET_MODE_VALID, &loss, &accuracy));
  EXPECT(loss == 0.0625 && isnan(accuracy));
  status = -7;
  EXPECT(failed(ml_train_model_run(model, NULL), ML_ERROR_UNKNOWN, "-7"));
  OK(ml_train_model_destroy(model));
}

static void trainsFromAFileAndReopens(void) {
  FILE* file = fopen("sample.dat", "wb");
  fwrite((float[]){1, 0}, sizeof(float), 2, file);
  fclose(file);
  ml_train_dataset_h data;
  ml_train_model_h model = halving();
  OK(ml_train_dataset_create_with_file(&data, "sample.dat", NULL, NULL));
  OK(ml_train_dataset_add_by_name(data, ML_TRAIN_DATASET_MODE_VALID, "random"));
  OK(ml_train_dataset_set_property_for_mode_with_single_param(data, ML_TRAIN_DATASET_MODE_VALID,
                                                              "samples=3"));
  OK(ml_train_model_set_dataset(model, data));
  OK(ml_train_model_run_with_single_param(model, NULL));
  remove("saved.ini");
  OK(ml_train_model_save(model, "saved.ini", ML_TRAIN_MODEL_FORMAT_INI_WITH_BIN));
  OK(ml_train_model_destroy(model));

  OK(ml_train_model_construct_with_conf("saved.ini", &model));
  EXPECT(weightOf(model) == 1);
  OK(ml_train_model_load(model, "saved.bin", ML_TRAIN_MODEL_FORMAT_BIN));
  OK(ml_train_model_run(model, "continue_train=true", "epochs=3", NULL));
  EXPECT(weightOf(model) == 0.125F);

  char* summary;
  ml_train_layer_h layer;
  ml_train_layer_h again;
  OK(ml_train_model_get_summary(model, ML_TRAIN_SUMMARY_LAYER, &summary));
  EXPECT(strstr(summary, "unit = 1") != NULL);
  free(summary);
  OK(ml_train_model_get_layer(model, "fc", &layer));
  OK(ml_train_model_get_layer(model, "FC", &again));
  EXPECT(layer == again);
  REFUSED(ml_train_layer_destroy(layer), "belongs");
  OK(ml_train_model_destroy(model));
  REFUSED(ml_train_layer_set_property(layer, "unit=2", NULL), "destroyed");
}

static void infersFromTensors(void) {
  ml_train_model_h model = halving();
  ml_tensors_info_h info;
  ml_tensors_data_h data;
  ml_tensors_data_h outputs;
  OK(ml_train_model_get_weight(model, "fc", &data, &info));
  *valuesOf(data, 1) = 3;
  OK(ml_train_model_set_weight(model, "fc", data));
  OK(ml_tensors_data_destroy(data));
  OK(ml_tensors_info_destroy(info));

  ml_tensor_dimension shape;
  size_t size;
  OK(ml_train_model_get_output_tensors_info(model, &info));
  OK(ml_tensors_info_get_tensor_dimension(info, 0, shape));
  EXPECT(shape[0] == 2 && shape[3] == 1);
  shape[0] = 3;
  OK(ml_tensors_info_set_tensor_dimension(info, 0, shape));
  OK(ml_tensors_info_get_tensor_size(info, -1, &size));
  EXPECT(size == 12);
  OK(ml_tensors_data_create(info, &data));
  REFUSED(ml_tensors_data_set_tensor_data(data, 0, (float[]){1, 2, 3, 4}, 16), "12 bytes");
  OK(ml_tensors_data_set_tensor_data(data, 0, (float[]){1, 2, 3}, size));
  OK(ml_train_model_inference(model, data, &outputs));
  EXPECT(valuesOf(outputs, 3)[2] == 9);
  REFUSED(ml_train_model_set_weight(model, "fc", data), "1:1:1:1");
  OK(ml_tensors_data_destroy(outputs));
  OK(ml_tensors_data_destroy(data));

  REFUSED(ml_tensors_info_set_tensor_type(info, 0, ML_TENSOR_TYPE_UINT8), "FLOAT32");
  REFUSED(ml_tensors_info_get_tensor_dimension(info, 1, shape), "no tensor 1");
  REFUSED(ml_tensors_info_set_tensor_dimension(info, 0, (ml_tensor_dimension){3, 1}), "at least 1");
  OK(ml_tensors_info_set_tensor_dimension(info, 0, (ml_tensor_dimension){3, 1, 1, 2}));
  OK(ml_tensors_data_create(info, &data));
  REFUSED(ml_train_model_inference(model, data, &outputs), "1:1:1");
  OK(ml_tensors_data_destroy(data));
  OK(ml_tensors_info_set_count(info, 2));
  REFUSED(ml_tensors_data_create(info, &data), "not been set");
  OK(ml_tensors_info_destroy(info));
  OK(ml_train_model_destroy(model));
}

static void partsBelongToWhatTheyAreAddedTo(void) {
  ml_train_model_h model = halving();
  ml_train_model_h other = halving();
  ml_train_optimizer_h first;
  ml_train_optimizer_h second;
  ml_train_lr_scheduler_h rate;
  OK(ml_train_optimizer_create(&first, ML_TRAIN_OPTIMIZER_TYPE_ADAM));
  OK(ml_train_optimizer_create_by_name(&second, "rmsprop"));
  OK(ml_train_lr_scheduler_create_by_name(&rate, "linear"));
  OK(ml_train_optimizer_set_lr_scheduler(second, rate));
  OK(ml_train_model_set_optimizer(model, first));
  REFUSED(ml_train_optimizer_destroy(first), "belongs");
  REFUSED(ml_train_model_set_optimizer(other, first), "only once");
  OK(ml_train_model_set_optimizer(model, second));
  OK(ml_train_optimizer_destroy(first));
  OK(ml_train_model_destroy(model));
  REFUSED(ml_train_model_destroy(model), "destroyed");
  REFUSED(ml_train_optimizer_destroy(second), "destroyed");
  REFUSED(ml_train_lr_scheduler_destroy(rate), "destroyed");

  ml_train_layer_h layer;
  OK(ml_train_layer_create_by_name(&layer, "prelu"));
  REFUSED(ml_train_model_add_layer(other, layer), "compiled");
  OK(ml_train_layer_destroy(layer));
  OK(ml_train_model_destroy(other));
}

static void badArgumentsGiveAStatus(void) {
  ml_train_model_h model = halving();
  ml_train_model_h none;
  ml_train_layer_h layer;
  ml_train_dataset_h data;
  char* text;
  REFUSED(ml_train_model_construct(NULL), "NULL");
  REFUSED(ml_train_model_construct_with_conf(NULL, &none), "NULL");
  REFUSED(ml_train_model_construct_with_conf("missing.ini", &none), "missing.ini");
  EXPECT(none == NULL);
  REFUSED(ml_train_model_run(NULL, NULL), "NULL");
  REFUSED(ml_train_model_run(model, "epoch=1", NULL), "did you mean 'epochs'?");
  REFUSED(ml_train_model_run(model, NULL), "train_set");
  REFUSED(ml_train_layer_destroy(model), "a layer");
  REFUSED(ml_train_model_get_layer(model, NULL, &layer), "NULL");
  REFUSED(ml_train_model_get_summary(model, (ml_train_summary_type_e)3, &text), "not 3");
  REFUSED(ml_train_model_save(model, "m.onnx", ML_TRAIN_MODEL_FORMAT_ONNX), "not supported");
  REFUSED(ml_train_layer_create(&layer, ML_TRAIN_LAYER_TYPE_UNKNOWN), "999");
  REFUSED(ml_train_layer_create(&layer, ML_TRAIN_LAYER_TYPE_BACKBONE_NNSTREAMER), "ONNX");
  REFUSED(ml_train_dataset_create_with_generator(&data, NULL, NULL, NULL), "NULL");
  OK(ml_train_dataset_create(&data));
  REFUSED(ml_train_dataset_add_file(data, (ml_train_dataset_mode_e)3, "sample.dat"), "mode");
  REFUSED(ml_train_model_set_dataset(model, data), "empty");
  OK(ml_train_dataset_destroy(data));
  OK(ml_train_model_destroy(model));
}

int main(void) {
  trainsFromAGenerator();
  trainsFromAFileAndReopens();
  infersFromTensors();
  partsBelongToWhatTheyAreAddedTo();
  badArgumentsGiveAStatus();
  return failures == 0 ? 0 : 1;
}
