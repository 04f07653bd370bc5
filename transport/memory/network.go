package memory

import (
	"errors"
	"fmt"
	"sync"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

var (
	errCut  = errors.New("the test cut the link")
	errDown = errors.New("the test has taken the network down")
)

// A Network carries the links of one connection, and fails on command.
type Network struct {
	mu    sync.Mutex
	down  bool
	links map[*link]struct{}
}

// Dial returns a Connector for cfg, whose URL is a memory one, with the Network
// that carries its links and no others. Pass the Connector to
// cfg.OpenConnector. It lets a test crash one of several connections.
func Dial(cfg transport.Config) (driver.Connector, *Network, error) {
	made, err := cfg.Connector()
	if err != nil {
		return nil, nil, err
	}
	c, ok := made.(*connector)
	if !ok {
		return nil, nil, fmt.Errorf("memory: %w: Dial needs a URL that begins with %s", messaging.ErrInvalid, scheme)
	}
	return c, &c.network, nil
}

// Cut drops the live link with no goodbye. The connection makes a new one.
func (n *Network) Cut() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for l := range n.links {
		l.Drop(errCut)
	}
}

// Down is Cut, and also refuses new links until Restore.
func (n *Network) Down() {
	n.setDown(true)
	n.Cut()
}

// Restore ends a Down.
func (n *Network) Restore() { n.setDown(false) }

func (n *Network) setDown(down bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.down = down
}

func (n *Network) add(l *link) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.down {
		return errDown
	}
	if n.links == nil {
		n.links = map[*link]struct{}{}
	}
	n.links[l] = struct{}{}
	return nil
}

func (n *Network) remove(l *link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.links, l)
}
