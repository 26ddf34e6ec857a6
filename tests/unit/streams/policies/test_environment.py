"""No variable outside ORDERLANE_* changes Faust's settings."""

import json
import os
import subprocess
import sys

from faust.types.settings import Settings as FaustSettings

PRINT_SETTINGS = """
import json, os, re, sys, warnings
from orderlane import streams

RANDOM_PARTS = r"0x\\w+|(orderlane-faust|f-reply)-[\\w-]+"
environment = dict(os.environ)
settings = streams.Settings(kafka="127.0.0.1:1", database="postgresql://127.0.0.1:1/unused")
policies = streams.Policies(timers=True, settings=settings)
app = policies.app
app.finalize()
app.transport
assert dict(os.environ) == environment
warnings.simplefilter("ignore")
values = {name: getattr(app.conf, name) for name in app.conf.SETTINGS} | {"fixups": app.fixups}
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("faust", "mode", "aiokafka"):
        constants = vars(module).items()
        values |= {f"{name}.{k}": v for k, v in constants if k.isupper() and type(v) in (bool, int)}
print(json.dumps({
    name: re.sub(RANDOM_PARTS, "", repr(value)) for name, value in values.items()
}))
"""
IMPORT_TIME_VARIABLES = {
    "FAUST_LOOP": "gevent",
    "F_WEB_PORT": "tcp://10.0.0.1:80",
    "FAUST_STRICT": "1",
    "FAUST_DATADIR": "elsewhere",
    "NO_CYTHON": "1",
    "DEVLOG": "1",
    "TYPEXPR_DEBUG": "1",
    "AIOKAFKA_NO_EXTENSIONS": "1",
    "DJANGO_SETTINGS_MODULE": "shop.settings",
}


def read_faust_settings(variables, *arguments):
    command = [sys.executable, "-Pc", PRINT_SETTINGS, *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0 and "Django" not in result.stderr, result.stderr
    return json.loads(result.stdout)


def test_faust_ignores_the_environment_and_the_command_line():
    names = {setting.env_name for setting in FaustSettings.SETTINGS.values()} - {None}
    variables = dict.fromkeys(names - {"APP_ENV_PREFIX"}, "7")
    variables |= {"APP_VERSION": "1.4.2", "BROKER_URL": "redis://127.0.0.1:1"}

    actual_settings = read_faust_settings(variables | IMPORT_TIME_VARIABLES, "--loop", "eventlet")

    assert actual_settings == read_faust_settings({})
