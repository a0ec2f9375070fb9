"""What a kernel's process runs. It is handed over as text, since the sandbox may not see turnfold.

Its arguments are the memory limit in bytes, and the folder that holds the connection file.
"""

CONNECTION, PORTS = "k.json", "ports.json"

CODE = f"""
import json, os, sys, traceback
memory, folder = int(sys.argv[1]), sys.argv[2]
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux":
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    memory = memory if hard == resource.RLIM_INFINITY else min(memory, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))

from ipykernel.kernelapp import IPKernelApp
app = IPKernelApp.instance()
app.initialize(["-f", folder + "/{CONNECTION}", "--HistoryManager.enabled=False",
                "--colors=nocolor", "--InteractiveShell.cache_size=0"])

def brief(shell, kind, error, trace, tb_offset=None):
    # The cell's own lines and the error. Libraries' frames would only fill the prompt.
    frames = [f for f in traceback.extract_tb(trace) if f.filename in shell.compile._filename_map]
    lines = ["Traceback (most recent call last):"]
    lines += [f'  File "<cell>", line {{f.lineno}}\\n    {{f.line}}' for f in frames[-3:]]
    if isinstance(error, SyntaxError):
        error.filename = "<cell>"
    lines.append("".join(traceback.format_exception_only(error)).rstrip())
    shell._showtraceback(kind, error, lines)
    return []

app.shell.set_custom_exc((Exception, KeyboardInterrupt), brief)
sys.path.append("")

# The kernel chooses its own ports, so that no other program can take one in between.
names = ("shell_port", "iopub_port", "stdin_port", "control_port")
with open(folder + "/draft", "w") as file:
    json.dump({{name: getattr(app, name) for name in names}}, file)
os.replace(folder + "/draft", folder + "/{PORTS}")
app.start()
"""
