# Every source here, so that a new layer is one file. Meson lists them as it configures, which the scripts do each
# time. Reading the page of keys makes a plain `ninja` do so too, once a layer has been added to it.
import('fs').read('../docs/keys.md')
sources += files(run_command('sh', '-c', 'cd "$0" && LC_ALL=C ls *.cpp', meson.current_source_dir(), check: true).stdout().split())
