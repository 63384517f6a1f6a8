suites += {'formats': files('array_files_test.cpp', 'file_test.cpp', 'ini_test.cpp', 'weights_files_test.cpp')}
