// Learns which points lie inside a circle, saves the model, and predicts from the saved file.
#include <nntrainer.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status) {
  if (status == ML_ERROR_NONE) return;
  fprintf(stderr, "%s\n", ml_train_get_last_error());
  exit(1);
}

typedef struct {
  unsigned int random;
  int given;
} Points;

/// From -1 to 1.
static float coordinate(Points* points) {
  points->random = points->random * 1664525U + 1013904223U;
  return (float)(points->random >> 8) / (1 << 23) - 1;
}

static int nextPoint(float** inputs, float** labels, bool* last, void* data) {
  Points* points = data;
  const float x = inputs[0][0] = coordinate(points);
  const float y = inputs[0][1] = coordinate(points);
  labels[0][0] = x * x + y * y < 0.5F ? 1 : 0;
  *last = ++points->given % 2000 == 0;
  return ML_ERROR_NONE;
}

static void addDense(ml_train_model_h model, const char* settings) {
  ml_train_layer_h layer;
  check(ml_train_layer_create(&layer, ML_TRAIN_LAYER_TYPE_FC));
  check(ml_train_layer_set_property(layer, settings, NULL));
  check(ml_train_model_add_layer(model, layer));
}

static void train(const char* path) {
  ml_train_model_h model;
  check(ml_train_model_construct(&model));
  addDense(model, "input_shape=2 | unit=32 | activation=relu");
  addDense(model, "unit=1 | activation=sigmoid");

  ml_train_optimizer_h adam;
  check(ml_train_optimizer_create(&adam, ML_TRAIN_OPTIMIZER_TYPE_ADAM));
  check(
      ml_train_optimizer_set_property(adam, "learning_rate=0.02", "decay_rate=0.5", "decay_steps=500", NULL));
  check(ml_train_model_set_optimizer(model, adam));

  Points training = {1, 0};
  Points testing = {2, 0};
  ml_train_dataset_h points;
  check(ml_train_dataset_create(&points));
  check(ml_train_dataset_add_generator(points, ML_TRAIN_DATASET_MODE_TRAIN, nextPoint, &training));
  check(ml_train_dataset_add_generator(points, ML_TRAIN_DATASET_MODE_TEST, nextPoint, &testing));
  check(ml_train_model_set_dataset(model, points));

  check(ml_train_model_compile(model, "loss=cross", "batch_size=32", NULL));
  check(ml_train_model_run(model, "epochs=40", NULL));

  double accuracy;
  check(ml_train_model_evaluate(model, ML_TRAIN_DATASET_MODE_TEST, NULL, &accuracy));
  printf("accuracy %.1f%%\n", 100 * accuracy);
  check(ml_train_model_save(model, path, ML_TRAIN_MODEL_FORMAT_SAFETENSORS));
  check(ml_train_model_destroy(model));  // And with it the layers, the optimizer and the data set.
}

static void predict(const char* path) {
  ml_train_model_h model;
  check(ml_train_model_construct_with_conf(path, &model));

  const float points[2][2] = {{0.3F, -0.2F}, {0.9F, 0.6F}};
  ml_tensors_info_h info;
  ml_tensors_data_h inputs;
  check(ml_train_model_get_input_tensors_info(model, &info));
  check(ml_tensors_info_set_tensor_dimension(info, 0, (ml_tensor_dimension){2, 1, 1, 2}));
  check(ml_tensors_data_create(info, &inputs));
  check(ml_tensors_data_set_tensor_data(inputs, 0, points, sizeof points));

  ml_tensors_data_h outputs;
  void* values;
  size_t bytes;
  check(ml_train_model_inference(model, inputs, &outputs));
  check(ml_tensors_data_get_tensor_data(outputs, 0, &values, &bytes));
  const float* inside = values;
  for (size_t i = 0; i < bytes / sizeof(float); ++i)
    printf("(%g, %g) is %s\n", points[i][0], points[i][1], inside[i] > 0.5F ? "inside" : "outside");

  check(ml_tensors_data_destroy(outputs));
  check(ml_tensors_data_destroy(inputs));
  check(ml_tensors_info_destroy(info));
  check(ml_train_model_destroy(model));
}

int main(void) {
  train("circle.safetensors");
  predict("circle.safetensors");
  return 0;
}
