package transport

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

var registry = struct {
	sync.RWMutex
	factories map[string]driver.Factory
}{factories: map[string]driver.Factory{}}

// Register makes a driver serve the URLs with this scheme. A driver calls it
// from init. It panics if the scheme is taken.
func Register(scheme string, f driver.Factory) {
	registry.Lock()
	defer registry.Unlock()
	scheme = strings.ToLower(scheme)
	if _, taken := registry.factories[scheme]; taken {
		panic("transport: Register called twice for scheme " + scheme)
	}
	registry.factories[scheme] = f
}

// ownDrivers maps Ferry's schemes to the packages that register them.
var ownDrivers = map[string]string{"memory": "memory", "amqp": "amqp", "amqps": "amqp", "realm": "realm", "realms": "realm"}

var schemePrefix = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*://`)

// lookUp finds a URL's driver, and returns the URL in the form that drivers
// are promised. Its errors repeat only the scheme: the rest may be a secret.
func lookUp(url string) (driver.Factory, string, error) {
	const examples = "such as memory://, amqp://localhost or realm://localhost"
	url = strings.TrimFunc(url, func(r rune) bool { return unicode.IsSpace(r) || r == '\uFEFF' })
	prefix := schemePrefix.FindString(url)
	switch {
	case url == "":
		return nil, "", fmt.Errorf("%w: the URL is empty; give one %s", messaging.ErrInvalid, examples)
	case url[0] == '"' || url[0] == '\'':
		return nil, "", fmt.Errorf("%w: the URL begins with a quotation mark; remove the quotes around it", messaging.ErrInvalid)
	case prefix == "":
		return nil, "", fmt.Errorf("%w: the URL has no scheme; give one %s", messaging.ErrInvalid, examples)
	}
	scheme := strings.ToLower(strings.TrimSuffix(prefix, "://"))

	registry.RLock()
	defer registry.RUnlock()
	if factory, ok := registry.factories[scheme]; ok {
		return factory, scheme + url[len(scheme):], nil
	}
	if pkg, ok := ownDrivers[scheme]; ok {
		return nil, "", fmt.Errorf(`%w: no driver for the scheme %q is linked in; add import _ "github.com/ferrymq/ferry/transport/%s"`,
			messaging.ErrInvalid, scheme, pkg)
	}
	return nil, "", fmt.Errorf("%w: unknown URL scheme %q; this program has drivers for %q",
		messaging.ErrInvalid, scheme, slices.Sorted(maps.Keys(registry.factories)))
}
