# Gives opsreg::package, which is the header and torch's libraries, and the program opsreg_run.
cmake_minimum_required(VERSION 3.18...3.31)
project(opsreg_runner LANGUAGES CXX)

# Torch's own CMake files need a CUDA toolkit wherever torch has CUDA, so these lines find it.
set(TORCH_ROOT "" CACHE PATH "The folder that holds torch's include/ and lib/")
if(NOT TORCH_ROOT)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python3_EXECUTABLE}" -c "import torch; print(torch.__path__[0], end='')"
    OUTPUT_VARIABLE TORCH_ROOT)
endif()
if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "There is no torch in '${TORCH_ROOT}'; set TORCH_ROOT")
endif()

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  find_path(NLOHMANN_JSON_INCLUDE nlohmann/json.hpp)
  if(NOT NLOHMANN_JSON_INCLUDE)
    message(FATAL_ERROR "nlohmann/json is missing; pip install 'opsreg[runner]', "
                        "or set NLOHMANN_JSON_INCLUDE to the folder that holds nlohmann/")
  endif()
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED GLOBAL)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${NLOHMANN_JSON_INCLUDE}")
endif()
find_package(Threads REQUIRED)

add_library(opsreg_package INTERFACE)
add_library(opsreg::package ALIAS opsreg_package)
target_compile_features(opsreg_package INTERFACE cxx_std_20)
target_include_directories(opsreg_package INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(opsreg_package SYSTEM INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(opsreg_package INTERFACE
  nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
# No symbol is taken from the CUDA libraries, but they register the loader for GPUs.
target_link_options(opsreg_package INTERFACE "LINKER:--no-as-needed")
foreach(name torch torch_cpu c10 torch_cuda c10_cuda)
  if(EXISTS "${TORCH_ROOT}/lib/lib${name}.so")
    target_link_libraries(opsreg_package INTERFACE "${TORCH_ROOT}/lib/lib${name}.so")
  endif()
endforeach()

# Graphs and pinned tiers need CUDA's headers, of the toolkit or of the wheels beside torch.
file(GLOB CUDA_RUNTIME "${TORCH_ROOT}/../nvidia/*/lib/libcudart.so.*")
set(toolkits $ENV{CUDA_HOME} /usr/local/cuda)
if(NOT CUDA_RUNTIME)
  unset(CUDA_RUNTIME)
  find_library(CUDA_RUNTIME cudart HINTS ${toolkits} PATH_SUFFIXES lib64 lib)
endif()
find_path(CUDA_INCLUDE crt/host_config.h
  HINTS ${toolkits} "${TORCH_ROOT}/../triton/backends/nvidia" PATH_SUFFIXES include)
if(EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so" AND CUDA_RUNTIME AND CUDA_INCLUDE)
  file(GLOB headers "${TORCH_ROOT}/../nvidia/*/include")
  target_compile_definitions(opsreg_package INTERFACE OPSREG_CUDA)
  target_include_directories(opsreg_package SYSTEM INTERFACE ${headers} "${CUDA_INCLUDE}")
  target_link_libraries(opsreg_package INTERFACE "${CUDA_RUNTIME}")
endif()

add_executable(opsreg_run main.cpp)
target_link_libraries(opsreg_run PRIVATE opsreg::package)
target_compile_definitions(opsreg_run PRIVATE AT_PER_OPERATOR_HEADERS) # It builds sooner.
target_compile_options(opsreg_run PRIVATE -Wall -Wextra)
