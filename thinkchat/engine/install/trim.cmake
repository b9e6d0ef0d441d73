# Cuts llama.cpp's build down to what thinkchat loads. CMake reads this file right after
# llama.cpp's project() call, since llama-cpp-python overrides the same options on the command line.
# `common` and `mtmd` are left out. The kernels, sampling and the KV cache keep -O3.
include("${CMAKE_CURRENT_LIST_DIR}/kernels.cmake")
if(LLAVA_BUILD)
    return()
endif()

set(LLAMA_BUILD_COMMON OFF)
set(LLAMA_ALL_WARNINGS OFF)

function(thinkchat_trim_targets)
    set_target_properties(vendor-hash PROPERTIES EXCLUDE_FROM_ALL ON)
    if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
        return()
    endif()
    # Code that loads a model or describes its graph does no arithmetic, and is slow to optimise.
    # The option is the target's because one on a source would take it out of the unity build.
    target_compile_options(llama PRIVATE -O1)
    file(GLOB hot "${CMAKE_CURRENT_SOURCE_DIR}/src/*.cpp")
    list(FILTER hot EXCLUDE REGEX "/llama(-(adapter|arch|chat|grammar|model[^/]*))?\\.cpp$")
    set_source_files_properties(${hot} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O3)
    # This one only fills tables, once.
    set_source_files_properties("${CMAKE_CURRENT_SOURCE_DIR}/src/unicode-data.cpp"
        TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O0)
endfunction()
cmake_language(DEFER CALL thinkchat_trim_targets)
