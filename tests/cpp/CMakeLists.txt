find_package(GTest REQUIRED)

add_executable(warpfit_tests disk_cache_test.cpp interface_test.cpp planning_test.cpp)
target_link_libraries(warpfit_tests PRIVATE warpfit warpfit_internal GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_options(warpfit_tests PRIVATE -O0)  # Optimising tests takes longer than running them.
add_test(NAME warpfit_tests COMMAND warpfit_tests)
set_tests_properties(warpfit_tests PROPERTIES ENVIRONMENT WARPFIT_TUNING=off)

get_target_property(emulator_type warpfit_emulator TYPE)
if(emulator_type STREQUAL SHARED_LIBRARY)
  target_sources(warpfit_tests PRIVATE gemm_test.cpp launch_test.cpp)
  target_compile_definitions(warpfit_tests PRIVATE WARPFIT_EMULATOR="$<TARGET_FILE:warpfit_emulator>")
  add_dependencies(warpfit_tests warpfit_emulator)
endif()

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME installs COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME serves_find_package
  COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/consumer consumer
          --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
          --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
          --test-command consumer)
set_tests_properties(installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(serves_find_package PROPERTIES FIXTURES_REQUIRED installed)

# The example owns its buffers and its stream, so it needs the CUDA runtime to build, and a GPU to run.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart_static)
  add_test(NAME example_builds
    COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp example
            --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
            --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                            -DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..)
  add_test(NAME example_runs COMMAND ${CMAKE_CURRENT_BINARY_DIR}/example/example)
  set_tests_properties(example_builds PROPERTIES FIXTURES_REQUIRED installed FIXTURES_SETUP example)
  set_tests_properties(example_runs PROPERTIES FIXTURES_REQUIRED example SKIP_RETURN_CODE 77)
endif()
