// The C interface: nntrainer's, and inference. docs/c.md explains it.
//
// Each function returns an ml_error_e. A `...` is a list of "key=value" strings that ends in NULL, and its
// `_with_single_param` twin takes one string with bars between the settings.
// What is added to a model or an optimizer is destroyed with it, and cannot be destroyed or added again
// before that. An optimizer, schedule or data set that is replaced by another is the caller's again.
#pragma once
// NOLINTBEGIN(modernize-*): this is C.

#include "nntrainer-api-common.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef void* ml_train_model_h;
typedef void* ml_train_layer_h;
typedef void* ml_train_optimizer_h;
typedef void* ml_train_lr_scheduler_h;
typedef void* ml_train_dataset_h;

int ml_train_model_construct(ml_train_model_h* model);
/// From an INI file, or a checkpoint with its weights.
int ml_train_model_construct_with_conf(const char* path, ml_train_model_h* model);
int ml_train_model_destroy(ml_train_model_h model);
int ml_train_model_add_layer(ml_train_model_h model, ml_train_layer_h layer);
/// The handle belongs to the model.
int ml_train_model_get_layer(ml_train_model_h model, const char* name, ml_train_layer_h* layer);
int ml_train_model_set_optimizer(ml_train_model_h model, ml_train_optimizer_h optimizer);
/// Takes the files and generators that `dataset` has now.
int ml_train_model_set_dataset(ml_train_model_h model, ml_train_dataset_h dataset);
int ml_train_model_compile(ml_train_model_h model, ...);
int ml_train_model_compile_with_single_param(ml_train_model_h model, const char* settings);
/// Trains.
int ml_train_model_run(ml_train_model_h model, ...);
int ml_train_model_run_with_single_param(ml_train_model_h model, const char* settings);
int ml_train_model_save(ml_train_model_h model, const char* path, ml_train_model_format_e format);
int ml_train_model_load(ml_train_model_h model, const char* path, ml_train_model_format_e format);
/// The caller frees `*summary`.
int ml_train_model_get_summary(ml_train_model_h model, ml_train_summary_type_e verbosity, char** summary);
/// Copies of a layer's weights. The caller destroys both lists.
int ml_train_model_get_weight(ml_train_model_h model, const char* layer, ml_tensors_data_h* weights,
                              ml_tensors_info_h* info);
/// For a batch of `batch_size`. The outputs' shapes are those of the labels. The caller destroys `*info`.
int ml_train_model_get_input_tensors_info(ml_train_model_h model, ml_tensors_info_h* info);
int ml_train_model_get_output_tensors_info(ml_train_model_h model, ml_tensors_info_h* info);

int ml_train_layer_create(ml_train_layer_h* layer, ml_train_layer_type_e type);
int ml_train_layer_destroy(ml_train_layer_h layer);
int ml_train_layer_set_property(ml_train_layer_h layer, ...);
int ml_train_layer_set_property_with_single_param(ml_train_layer_h layer, const char* settings);

int ml_train_optimizer_create(ml_train_optimizer_h* optimizer, ml_train_optimizer_type_e type);
int ml_train_optimizer_destroy(ml_train_optimizer_h optimizer);
int ml_train_optimizer_set_property(ml_train_optimizer_h optimizer, ...);
int ml_train_optimizer_set_property_with_single_param(ml_train_optimizer_h optimizer, const char* settings);
int ml_train_optimizer_set_lr_scheduler(ml_train_optimizer_h optimizer, ml_train_lr_scheduler_h scheduler);

int ml_train_lr_scheduler_create(ml_train_lr_scheduler_h* scheduler, ml_train_lr_scheduler_type_e type);
int ml_train_lr_scheduler_destroy(ml_train_lr_scheduler_h scheduler);
int ml_train_lr_scheduler_set_property(ml_train_lr_scheduler_h scheduler, ...);
int ml_train_lr_scheduler_set_property_with_single_param(ml_train_lr_scheduler_h scheduler,
                                                         const char* settings);

/// A data set handle holds a source for each mode.
int ml_train_dataset_create(ml_train_dataset_h* dataset);
/// `valid` and `test` may be NULL.
int ml_train_dataset_create_with_file(ml_train_dataset_h* dataset, const char* train, const char* valid,
                                      const char* test);
int ml_train_dataset_create_with_generator(ml_train_dataset_h* dataset, ml_train_datagen_cb train,
                                           ml_train_datagen_cb valid, ml_train_datagen_cb test);
int ml_train_dataset_destroy(ml_train_dataset_h dataset);
int ml_train_dataset_add_file(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode, const char* path);
int ml_train_dataset_add_generator(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode,
                                   ml_train_datagen_cb generator, void* user_data);
/// In these lists, "user_data" is followed by the pointer that a generator gets.
int ml_train_dataset_set_property(ml_train_dataset_h dataset, ...);
int ml_train_dataset_set_property_for_mode(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode, ...);
int ml_train_dataset_set_property_for_mode_with_single_param(ml_train_dataset_h dataset,
                                                             ml_train_dataset_mode_e mode,
                                                             const char* settings);

// nntrainer does not have the rest.

/// Why the last call that failed on this thread did; empty if none has. Valid until the next one fails.
const char* ml_train_get_last_error(void);

/// `inputs` has a tensor for each input, with any number of samples. The caller destroys `*outputs`.
int ml_train_model_inference(ml_train_model_h model, ml_tensors_data_h inputs, ml_tensors_data_h* outputs);
/// The accuracy is from 0 to 1, or NaN if the labels are not classes. Either pointer may be NULL.
int ml_train_model_evaluate(ml_train_model_h model, ml_train_dataset_mode_e mode, double* loss,
                            double* accuracy);
/// `weights` is shaped as ml_train_model_get_weight gives it.
int ml_train_model_set_weight(ml_train_model_h model, const char* layer, ml_tensors_data_h weights);

/// By the `type` of an INI file, so also for the types that have no number.
int ml_train_layer_create_by_name(ml_train_layer_h* layer, const char* type);
int ml_train_optimizer_create_by_name(ml_train_optimizer_h* optimizer, const char* type);
int ml_train_lr_scheduler_create_by_name(ml_train_lr_scheduler_h* scheduler, const char* type);
int ml_train_dataset_add_by_name(ml_train_dataset_h dataset, ml_train_dataset_mode_e mode, const char* type);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)
