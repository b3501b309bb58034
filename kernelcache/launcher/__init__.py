"""The compiler launcher: `kernelcache-cc COMPILER ARG...` and `kernelcache-nvcc ARG...`.

    routing, automatic  bring a program's compiles here, under `kernelcache run`
    deepgemm            brings DeepGEMM's here
    command, options    read the command line
    request, actions    make a key of it, and of the compilers
    cached              asks the cache
    replay, renaming    a hit
    compiling           a miss: `running` the compiler, `tracing` its headers and `link_inputs`,
                        finding its `pins`

Until it has given a result, any step may raise NotUnderstood. The process then becomes the
compiler, with the command as it was given.
"""
