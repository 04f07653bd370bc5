package rabbittest

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
)

const maxClusterSize = 7

// Cluster is one or more nodes that share their queues.
type Cluster struct {
	Nodes []*Node

	install install
	dir     string
	env     []string
	ports   *portBlock
	helpers []*process
	certs   *authority // nil without Options.TLS
	close   func() error
}

// New starts a lone node and waits until it accepts clients. The error is
// [ErrNotInstalled] if there is no RabbitMQ.
func New(opts Options) (*Node, error) {
	c, err := NewCluster(1, opts)
	if err != nil {
		return nil, err
	}
	return c.Nodes[0], nil
}

// NewCluster starts size nodes, joins them, and waits until all accept clients.
func NewCluster(size int, opts Options) (*Cluster, error) {
	if size < 1 || size > maxClusterSize {
		return nil, fmt.Errorf("rabbittest: a cluster has 1 to %d nodes, not %d", maxClusterSize, size)
	}
	found, err := findInstall()
	if err != nil {
		return nil, err
	}
	c := &Cluster{install: found}
	c.close = sync.OnceValue(c.release)
	if err := c.prepare(opts); err != nil {
		return nil, errors.Join(fmt.Errorf("rabbittest: %w", err), c.Close())
	}
	for range size {
		if err := c.addNode(opts); err != nil {
			return nil, errors.Join(err, c.Close())
		}
	}
	return c, nil
}

// Addrs lists each node's AMQP host:port.
func (c *Cluster) Addrs() []string {
	addrs := make([]string, len(c.Nodes))
	for i, n := range c.Nodes {
		addrs[i] = n.Addr()
	}
	return addrs
}

// Close kills the nodes and removes their files. It may be repeated.
func (c *Cluster) Close() error { return c.close() }

func (c *Cluster) release() error {
	for _, n := range c.Nodes {
		n.Kill()
	}
	for _, p := range c.helpers {
		p.kill()
	}
	if c.ports != nil {
		_ = c.ports.claim.Close()
	}
	return os.RemoveAll(c.dir)
}

// prepare makes what the nodes share: a directory, ports, a cookie,
// certificates and a port mapper of their own.
func (c *Cluster) prepare(opts Options) (err error) {
	if c.dir, err = os.MkdirTemp("", "rabbittest-"); err != nil {
		return err
	}
	janitor, err := startJanitor(c.dir)
	if err != nil {
		return err
	}
	c.helpers = append(c.helpers, janitor)
	if c.ports, err = claimPorts(); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(c.dir, ".erlang.cookie"), []byte(rand.Text()), 0o400); err != nil {
		return err
	}
	if opts.TLS {
		if c.certs, err = newAuthority(c.dir); err != nil {
			return err
		}
	}
	// Nothing else is inherited, so that settings for a real broker on this
	// machine stay out.
	c.env = []string{
		"PATH=" + c.install.path,
		"HOME=" + c.dir,
		"LANG=C.UTF-8",
		"ERL_EPMD_ADDRESS=127.0.0.1",
		"ERL_EPMD_PORT=" + strconv.Itoa(c.ports.next()),
		"ERL_CRASH_DUMP_SECONDS=0",
		"ERL_AFLAGS=-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none",
		"RABBITMQ_CONF_ENV_FILE=" + filepath.Join(c.dir, "absent"),
		"RABBITMQ_SCHEDULER_BIND_TYPE=u",
		"RABBITMQ_CTL_DIST_PORT_MIN=0",
		"RABBITMQ_CTL_DIST_PORT_MAX=0",
	}
	epmd, err := startProcess([]string{"epmd"}, c.env, c.dir, filepath.Join(c.dir, "epmd.log"))
	if err != nil {
		return err
	}
	c.helpers = append(c.helpers, epmd)
	return nil
}

func (c *Cluster) addNode(opts Options) error {
	id := "rabbit" + strconv.Itoa(len(c.Nodes)+1)
	n := &Node{
		cluster:  c,
		name:     id + "@localhost",
		dir:      filepath.Join(c.dir, id),
		port:     c.ports.next(),
		tlsPort:  c.ports.next(),
		distPort: c.ports.next(),
	}
	c.Nodes = append(c.Nodes, n)
	if err := n.configure(opts); err != nil {
		return fmt.Errorf("rabbittest: %w", err)
	}
	return n.Start()
}
