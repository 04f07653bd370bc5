package rabbittest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// patience bounds each wait for a node. It is long because machines that run
// tests are often loaded.
const patience = 3 * time.Minute

// Node is one RabbitMQ broker. Its methods are safe for concurrent use, and
// those that act on the broker run one at a time.
type Node struct {
	cluster                 *Cluster
	name, dir               string
	port, tlsPort, distPort int

	mu      sync.Mutex
	process *process // nil while stopped
	console *console
}

// Name is the node's name in its cluster, such as rabbit1@localhost.
func (n *Node) Name() string { return n.name }

// Addr is the AMQP listener's host:port. A restart keeps it.
func (n *Node) Addr() string { return loopback(n.port) }

// URL logs in as guest to the default vhost.
func (n *Node) URL() string { return n.DefaultVhost().URL() }

// Close closes the node's cluster.
func (n *Node) Close() error { return n.cluster.Close() }

// Start boots a stopped node on its old files and ports, and waits until it
// accepts clients. It does nothing to a running one.
func (n *Node) Start() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.process != nil {
		return nil
	}
	if err := n.boot(); err != nil {
		n.killLocked()
		return fmt.Errorf("rabbittest: start %s: %w; its log ends:\n%s", n.name, err, n.logTail())
	}
	return nil
}

// Stop shuts the node down cleanly, as a service manager does, and waits.
func (n *Node) Stop() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.process == nil {
		return nil
	}
	defer n.killLocked()
	err := n.process.cmd.Process.Signal(syscall.SIGTERM)
	if err == nil {
		err = n.console.awaitEnd()
	}
	if err != nil {
		return fmt.Errorf("rabbittest: stop %s: %w", n.name, err)
	}
	return nil
}

// Restart is Stop, then Start.
func (n *Node) Restart() error {
	if err := n.Stop(); err != nil {
		return err
	}
	return n.Start()
}

// Kill sends the node SIGKILL and waits until it is gone.
func (n *Node) Kill() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.killLocked()
}

// PID is the broker's process id, or 0 while it is stopped.
func (n *Node) PID() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.process == nil {
		return 0
	}
	return n.process.cmd.Process.Pid
}

// Ctl runs rabbitmqctl on the node and returns its output. That takes about a
// second, where [Node.Eval] and the methods built on it take milliseconds.
func (n *Node) Ctl(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, n.script("rabbitmqctl"), append([]string{"--quiet"}, args...)...)
	cmd.Env, cmd.Dir, cmd.WaitDelay = n.env(), n.dir, time.Second
	out, err := cmd.CombinedOutput()
	if err != nil {
		return string(out), fmt.Errorf("rabbittest: rabbitmqctl: %w: %s", err, out)
	}
	return string(out), nil
}

// Log is all that the node has logged.
func (n *Node) Log() string {
	text, err := os.ReadFile(n.file("log"))
	if err != nil {
		return err.Error()
	}
	return string(text)
}

func (n *Node) logTail() string {
	log := n.Log()
	return log[max(0, len(log)-4000):]
}

func (n *Node) boot() error {
	console, theirs, err := newConsole()
	if err != nil {
		return err
	}
	n.console = console
	argv := []string{n.script("rabbitmq-server"), "-eval", consoleProgram}
	n.process, err = startProcess(argv, n.env(), n.dir, n.file("log"), theirs...)
	for _, f := range theirs {
		err = errors.Join(err, f.Close())
	}
	if err != nil {
		return err
	}
	// The console starts when the boot has finished.
	_, err = console.eval("true = rabbit:is_running()")
	return err
}

func (n *Node) killLocked() {
	if n.process != nil {
		n.process.kill()
	}
	if n.console != nil {
		n.console.close()
	}
	n.process, n.console = nil, nil
}

func (n *Node) file(name string) string { return filepath.Join(n.dir, name) }

func (n *Node) script(name string) string { return filepath.Join(n.cluster.install.scripts, name) }

func (n *Node) env() []string {
	return slices.Concat(n.cluster.env, []string{
		// This makes the start script exec the broker, so that signals reach it.
		"RUNNING_UNDER_SYSTEMD=true",
		"RABBITMQ_NODENAME=" + n.name,
		"RABBITMQ_DIST_PORT=" + strconv.Itoa(n.distPort),
		"RABBITMQ_CONFIG_FILE=" + n.file("rabbitmq.conf"),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + n.file("advanced.config"),
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + n.file("enabled_plugins"),
		"RABBITMQ_MNESIA_BASE=" + n.file("data"),
		"RABBITMQ_LOG_BASE=" + n.dir,
		"RABBITMQ_LOGS=-",
	})
}

// configure writes the node's configuration files.
func (n *Node) configure(opts Options) error {
	config := []string{"listeners.tcp.1 = " + n.Addr(), "log.console.use_colors = off"}
	plugins := opts.Plugins
	if first := n.cluster.Nodes[0]; n != first {
		config = append(config,
			"cluster_formation.peer_discovery_backend = classic_config",
			"cluster_formation.classic_config.nodes.1 = "+first.name,
			"cluster_formation.classic_config.nodes.2 = "+n.name)
	}
	if opts.TLS {
		config = append(config, n.tlsSettings(opts.RequireClientCert)...)
		plugins = slices.Concat(plugins, []string{"rabbitmq_auth_mechanism_ssl"})
	}
	files := map[string]string{
		"rabbitmq.conf":   strings.Join(slices.Concat(config, opts.Config), "\n"),
		"enabled_plugins": "[" + strings.Join(plugins, ",") + "].",
	}
	if opts.Advanced != "" {
		files["advanced.config"] = opts.Advanced
	}
	err := os.Mkdir(n.dir, 0o700)
	for name, text := range files {
		err = errors.Join(err, os.WriteFile(n.file(name), []byte(text+"\n"), 0o600))
	}
	return err
}
