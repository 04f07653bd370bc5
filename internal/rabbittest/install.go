package rabbittest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// ErrNotInstalled means that there is no RabbitMQ to run.
var ErrNotInstalled = errors.New("rabbittest: no rabbitmq-server on PATH; `make test` installs one")

// install is where a RabbitMQ's programs are.
type install struct {
	scripts string // holds rabbitmq-server and rabbitmqctl themselves
	path    string // a PATH that finds the matching Erlang first
}

func findInstall() (install, error) {
	server, err := exec.LookPath("rabbitmq-server")
	if err != nil {
		return install{}, ErrNotInstalled
	}
	dir, err := filepath.EvalSymlinks(filepath.Dir(server))
	if err != nil {
		return install{}, fmt.Errorf("rabbittest: %w", err)
	}
	found := install{scripts: dir, path: dir + string(os.PathListSeparator) + os.Getenv("PATH")}
	// Packages put a wrapper on PATH that changes directory (conda-forge) or
	// user (Debian).
	for _, behind := range []string{"../lib/rabbitmq/sbin", "../lib/rabbitmq/bin"} {
		if _, err := os.Stat(filepath.Join(dir, behind, "rabbitmq-server")); err == nil {
			found.scripts = filepath.Join(dir, behind)
		}
	}
	return found, nil
}
